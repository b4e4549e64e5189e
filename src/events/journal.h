#pragma once

#include <memory>
#include <thread>

#include "events/history.h"

namespace convoy::events {

/// A History in memory, and the file that mirrors it. A thread of its own does the writing, so no
/// disk can hold up a caller. Entries are appended. After a thinning, and after a write that has
/// failed, the whole file is replaced, so a disk that was full for a while leaves no gap.
/// Any thread may call any method.
class Journal {
 public:
  /// With an empty path it writes no file.
  Journal(Launch launch, std::string path);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  void add(const Sample& sample);
  void add(const Values& values);
  void add(const Note& note);
  void amend(int worker, double seconds, Use use);

  /// The time since each worker's last sample, as it looks so far. It is not written.
  void set_drafts(std::vector<Sample> drafts);

  [[nodiscard]] History history(bool with_drafts) const;

  /// The errno with which the last write failed, or 0.
  [[nodiscard]] int error() const;

  /// Waits up to 10 s for the file to be complete, and returns whether it is.
  bool close();

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  std::thread thread_;
};

}  // namespace convoy::events
