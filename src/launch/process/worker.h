#pragma once

#include <list>

#include "launch/machine/oom.h"
#include "launch/output/relay.h"
#include "launch/process/guardian.h"

namespace convoy::launch {

/// One started process: its output, the channel on which it reports, and how it ended.
class Worker {
 public:
  static constexpr std::size_t kMaxChannelConnections = 64;

  Worker(net::Loop& loop, Guardian& guardian, Logs& logs, WorkerPlan plan, Environment environment);

  [[nodiscard]] const WorkerPlan& plan() const { return plan_; }
  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] bool has_ended() const { return end_.has_value(); }
  [[nodiscard]] bool has_failed() const { return end_ && end_->wait_status != 0; }

  void note_end(const Tidings& tidings);

  /// Reads all that the process has written or reported so far.
  void catch_up();

  /// When it announced an error of its own making, if it has done so and still runs.
  [[nodiscard]] std::optional<std::int64_t> failing_since() const;

  /// Of a process that has failed, or has announced that it will.
  [[nodiscard]] membership::Failure failure(const std::string& where) const;

 private:
  struct Caller {
    Fd socket;
    std::optional<net::ReadWatch> watch;
  };

  void accept_callers();
  void listen_to(std::list<Caller>::iterator caller);

  net::Loop& loop_;
  Logs& logs_;
  WorkerPlan plan_;
  Relay relay_;
  Fd channel_;
  std::optional<net::ReadWatch> channel_watch_;
  std::list<Caller> callers_;
  OomKills oom_before_;
  pid_t pid_;
  std::optional<Tidings> end_;
  std::optional<std::int64_t> announced_at_;
  std::string traceback_;
};

}  // namespace convoy::launch
