convoy_component(checkpoint
  SOURCES commit.cpp comparison.cpp contents.cpp deduplicator.cpp directory.cpp directory_claim.cpp
          directory_lock.cpp export.cpp finite.cpp header.cpp import.cpp layout.cpp loader.cpp
          manifest.cpp model_entries.cpp origin.cpp peers.cpp piece.cpp piece_source.cpp
          reading.cpp retention.cpp saver.cpp slots.cpp snapshot.cpp
          snapshot_requests.cpp snapshot_survey.cpp writer.cpp
  USES convoy_fs)
