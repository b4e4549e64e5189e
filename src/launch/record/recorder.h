#pragma once

#include "launch/process/worker.h"
#include "launch/record/slot_accounting.h"
#include "telemetry/event_log.h"

namespace convoy::launch {

/// Writes this node's events: what the launcher tells it, and what it reads in the workers' pages.
class Recorder {
 public:
  /// Without a log directory the events stay in memory.
  Recorder(net::Loop& loop, Logs& logs, const JobSpec& spec, const std::string& node);
  ~Recorder();

  void note_generation(const membership::JobState& state);
  void note_state(const membership::JobState& state);
  void note_start(const Worker& worker);
  void on_message(const Worker& worker, const Report& report);
  void note_exit(const Worker& worker, int wait_status);
  /// A request for a relaunch is none.
  void note_failure(const membership::Failure& failure, bool is_chaos = false);
  void note_notice(const std::string& text);

  /// Completes the file, and tells the user where the time went. `signal` is 0, or has stopped
  /// the launcher.
  void finish(int exit_code, int signal);

  [[nodiscard]] std::shared_ptr<const telemetry::EventLog> event_log() const { return event_log_; }

 private:
  struct Lane {
    SlotAccounting accounting;
    std::string label;
    int rank = 0;
    pid_t trainer = 0;
    std::shared_ptr<telemetry::Progress> page;
    bool was_stopped = false;  ///< By a signal, in the stretch that is open.

    [[nodiscard]] SlotAccounting::Totals totals() const {
      return page ? page->accounting.read() : SlotAccounting::Totals{};
    }
  };

  Lane* lane_of(const Worker& worker);
  void look();
  telemetry::Sample look_at(int worker, Lane& lane);
  void end_process(int worker, Lane& lane, bool has_succeeded);
  void add(telemetry::Note note, double seconds_ago = 0);

  Logs& logs_;
  std::string path_;
  double began_at_ = telemetry::steady_seconds();
  /// From the steady clock to the time of day, once: a clock that is set leaves the events in
  /// order.
  double to_wall_ = static_cast<double>(wall_microseconds()) / 1e6 - began_at_;
  std::shared_ptr<telemetry::EventLog> event_log_;
  net::Timer timer_;

  std::map<int, Lane> lanes_;
  telemetry::Values values_;
  double last_entry_at_ = began_at_;
  std::optional<double> joined_at_;
  std::string run_;
  bool is_job_over_ = false;
  bool was_live_ = false;
  int regroupings_ = 0;
  bool has_steps_ = false;
};

}  // namespace convoy::launch
