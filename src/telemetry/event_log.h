#pragma once

#include <memory>
#include <thread>

#include "telemetry/history.h"

namespace convoy::telemetry {

/// A History in memory, and the file that mirrors it. A thread of its own does the writing, so no
/// disk can hold up a caller. Entries are appended. After a thinning, and after a write that has
/// failed, the whole file is replaced, so a disk that was full for a while leaves no gap.
/// Any thread may call any method.
class EventLog {
 public:
  /// With an empty path it writes no file.
  EventLog(Launch launch, std::string path);
  EventLog(const EventLog&) = delete;
  EventLog& operator=(const EventLog&) = delete;
  ~EventLog();

  void add(const Sample& sample);
  void add(const Values& values);
  void add(const Note& note);
  void amend(int worker, double seconds, TimeUse use);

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

}  // namespace convoy::telemetry
