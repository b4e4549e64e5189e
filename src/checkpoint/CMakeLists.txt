convoy_component(checkpoint
  SOURCES claim.cpp commit.cpp contents.cpp directory.cpp export.cpp header.cpp layout.cpp
          loader.cpp manifest.cpp peers.cpp piece.cpp reading.cpp saver.cpp slots.cpp snapshot.cpp
  USES convoy_fs)
