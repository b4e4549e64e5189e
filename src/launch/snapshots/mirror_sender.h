#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "checkpoint/snapshot.h"
#include "launch/output/logs.h"

namespace convoy::launch {

/// Sends this node's snapshots to the next node, one at a time, on a thread of its own. It marks
/// each snapshot when it is done with it, whatever came of it, since the worker waits for that.
class MirrorSender {
 public:
  struct Task {
    Fd file;
    std::string slot;  ///< A later snapshot of this name replaces this one in the mirror.
    net::Endpoint own_server;
    net::Endpoint mirror;
  };

  MirrorSender(net::Loop& loop, Logs& logs, std::string token);
  MirrorSender(const MirrorSender&) = delete;
  MirrorSender& operator=(const MirrorSender&) = delete;
  ~MirrorSender();

  void send(Task task);
  /// Drops all that is not sent yet.
  void cancel();

 private:
  void work();
  void carry_out(const Task& task, std::uint64_t round);
  void say(LogLevel level, const std::string& text);

  net::Loop& loop_;
  Logs& logs_;
  std::string token_;
  // Only the thread uses these.
  TimePoint next_time_;
  TimePoint retry_time_;
  int failures_ = 0;
  std::uint64_t last_round_ = 0;

  std::atomic<std::uint64_t> round_ = 0;  ///< Counts the calls of `cancel`.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool is_closing_ = false;
  std::thread thread_;
};

}  // namespace convoy::launch
