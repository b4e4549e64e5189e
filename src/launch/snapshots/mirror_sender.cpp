#include "launch/snapshots/mirror_sender.h"

#include "base/error.h"
#include "base/interrupt.h"
#include "checkpoint/snapshot_requests.h"

namespace convoy::launch {
namespace {

/// So that mirrors use the network for at most a tenth of the time, and leave it to the gradients.
constexpr int kRestForEachTransfer = 9;
constexpr Duration kRestAfterFailure = 2s;
/// A single failure usually means that the other node has just died, which is reported anyway.
constexpr int kFailuresWorthTelling = 3;

}  // namespace

MirrorSender::MirrorSender(net::Loop& loop, Logs& logs, std::string token)
    : loop_(loop), logs_(logs), token_(std::move(token)), thread_([this] { work(); }) {}

MirrorSender::~MirrorSender() {
  cancel();
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void MirrorSender::send(Task task) {
  {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  changed_.notify_one();
}

void MirrorSender::cancel() {
  const std::scoped_lock lock(mutex_);
  tasks_.clear();
  ++round_;
}

void MirrorSender::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return is_closing_ || !tasks_.empty(); });
    if (is_closing_) return;
    const Task task = std::move(tasks_.front());
    tasks_.pop_front();
    const std::uint64_t round = round_;
    lock.unlock();
    carry_out(task, round);
    lock.lock();
  }
}

void MirrorSender::carry_out(const Task& task, std::uint64_t round) {
  if (std::exchange(last_round_, round) != round) {
    next_time_ = retry_time_ = {};
    failures_ = 0;
  }
  const checkpoint::LiveSnapshot snapshot(task.file);
  const auto stamp = snapshot.stamp();
  if (!stamp) return;
  const InterruptScope scope([this, round] {
    if (round_ != round) fail(ErrorKind::kSystem, "the generation has ended");
  });
  try {
    const auto took = Clock::now() < retry_time_ ? std::nullopt
                                                 : send_mirror(task.mirror, token_, task.own_server,
                                                               task.slot, snapshot, *stamp);
    if (took) {
      failures_ = 0;
      next_time_ = std::max(next_time_, Clock::now()) + kRestForEachTransfer * *took;
      say(LogLevel::kDebug, concat("mirrored step ", stamp->step, " of ", task.slot));
    }
  } catch (const Error& error) {
    next_time_ = retry_time_ = Clock::now() + kRestAfterFailure * std::min(++failures_, 30);
    if (failures_ == kFailuresWorthTelling) {
      say(LogLevel::kWarning,
          concat("warning: this node's snapshots have no mirror at ", net::to_string(task.mirror),
                 ": ", error.what(),
                 ". After this node's loss, the job goes back to its last checkpoint"));
    }
  }
  snapshot.mark_mirrored(stamp->serial, next_time_);
}

void MirrorSender::say(LogLevel level, const std::string& text) {
  loop_.post([&logs = logs_, level, text] { logs.say(level, text); });
}

}  // namespace convoy::launch
