#pragma once

#include "events/journal.h"
#include "launch/process/worker.h"
#include "launch/record/time_sheet.h"

namespace convoy::launch {

/// Writes this node's events: what the launcher tells it, and what it reads in the workers' pages.
class Recorder {
 public:
  /// With an empty path the events stay in memory.
  Recorder(net::Loop& loop, Logs& logs, const JobSpec& spec, const std::string& node,
           std::string path);
  ~Recorder();

  void note_generation(const membership::JobState& state);
  void note_state(const membership::JobState& state);
  void note_start(const Worker& worker);
  void hear(const Worker& worker, const Report& report);
  void note_exit(const Worker& worker, int wait_status);
  /// A request for a relaunch is none.
  void note_failure(const membership::Failure& failure, bool is_chaos = false);
  void note_notice(const std::string& text);

  /// Completes the file, and tells the user where the time went. `signal` is 0, or has stopped
  /// the launcher.
  void finish(int exit_code, int signal);

  [[nodiscard]] std::shared_ptr<const events::Journal> journal() const { return journal_; }

 private:
  struct Lane {
    TimeSheet sheet;
    std::string label;
    int rank = 0;
    pid_t trainer = 0;
    std::shared_ptr<events::Progress> page;
    bool was_stopped = false;  ///< By a signal, in the stretch that is open.

    [[nodiscard]] TimeSheet::Books books() const {
      return page ? page->ledger.read() : TimeSheet::Books{};
    }
  };

  Lane* lane_of(const Worker& worker);
  void look();
  events::Sample look_at(int worker, Lane& lane);
  void end_process(int worker, Lane& lane, bool has_succeeded);
  void add(events::Note note, double seconds_ago = 0);

  Logs& logs_;
  std::string path_;
  double began_at_ = events::steady_seconds();
  /// From the steady clock to the time of day, once: a clock that is set leaves the events in
  /// order.
  double to_wall_ = static_cast<double>(wall_microseconds()) / 1e6 - began_at_;
  std::shared_ptr<events::Journal> journal_;
  net::Timer timer_;

  std::map<int, Lane> lanes_;
  events::Values values_;
  double last_entry_at_ = began_at_;
  std::optional<double> seated_at_;
  std::string run_;
  bool is_job_over_ = false;
  bool was_live_ = false;
  int regroupings_ = 0;
  bool has_steps_ = false;
};

}  // namespace convoy::launch
