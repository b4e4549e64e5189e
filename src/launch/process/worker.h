#pragma once

#include <list>

#include "events/channel.h"
#include "launch/machine/oom.h"
#include "launch/output/relay.h"
#include "launch/process/guardian.h"

namespace convoy::launch {

/// What a worker has said on its channel. To answer, take the socket.
struct Report {
  events::Event event;
  std::vector<Fd> descriptors;
  Fd& socket;
};

/// One started process: its output, the channel on which it reports, and how it ended.
class Worker {
 public:
  static constexpr std::size_t kMaxChannelConnections = 64;

  /// Hears the reports that concern more than this process.
  using Hearer = std::function<void(Worker&, Report&)>;

  Worker(net::Loop& loop, Guardian& guardian, Logs& logs, WorkerPlan plan, Environment environment,
         Hearer hearer);

  [[nodiscard]] const WorkerPlan& plan() const { return plan_; }
  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] bool has_ended() const { return end_.has_value(); }
  [[nodiscard]] bool has_failed() const { return end_ && end_->wait_status != 0; }

  /// The signal on which it has said that it stops, or 0.
  [[nodiscard]] int agreed_signal() const { return agreed_signal_; }

  /// If the process saves on a stop signal, sends it to that process alone and returns true.
  [[nodiscard]] bool signal_alone(int signal) const;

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
  void hear(Report& report);

  net::Loop& loop_;
  Logs& logs_;
  WorkerPlan plan_;
  Hearer hearer_;
  Relay relay_;
  Fd channel_;
  std::optional<net::ReadWatch> channel_watch_;
  std::list<Caller> callers_;
  OomKills oom_before_;
  pid_t pid_;
  std::optional<Tidings> end_;
  std::optional<std::int64_t> announced_at_;
  std::string traceback_;
  pid_t signal_handler_ = 0;  ///< This process, or the one that it wraps.
  int agreed_signal_ = 0;
};

}  // namespace convoy::launch
