#include "ps/trainer_sync.h"

namespace convoy::ps {

void TrainerSync::connect(int rank, int trainers) {
  const Lock lock(mutex_);
  if (trainers_.empty()) trainers_.resize(trainers);
  if (std::ssize(trainers_) != trainers) {
    fail(ErrorKind::kMismatch, "this server has ", counted(std::ssize(trainers_), "trainer"),
         ", but rank ", rank, " is one of ", trainers);
  }
  // Once all have gone, the next to come belongs to a new start of the job.
  const auto is_gone = [&](const Trainer& other) {
    return (other.has_finished || is_lost(other)) && other.connections == 0;
  };
  if (std::ranges::all_of(trainers_, is_gone)) {
    std::ranges::fill(trainers_, Trainer());
    pace_.reset();
  }
  Trainer& trainer = trainers_.at(rank);
  if (is_lost(trainer) || trainer.has_finished) {  // The others have not waited for it.
    for (const Trainer& other : trainers_) trainer.clock = std::max(trainer.clock, other.clock);
  }
  ++trainer.connections;
  trainer.has_finished = false;
  trainer.gone_since.reset();
}

void TrainerSync::disconnect(int rank) {
  const Lock lock(mutex_);
  Trainer& trainer = trainers_.at(rank);
  if (--trainer.connections == 0) trainer.gone_since = Clock::now();
}

void TrainerSync::finish(int rank) {
  const Lock lock(mutex_);
  trainers_.at(rank).has_finished = true;
  changed_.notify_all();
}

void TrainerSync::end_grace() {
  const Lock lock(mutex_);
  grace_ = 0s;
}

void TrainerSync::stop() {
  const Lock lock(mutex_);
  is_stopped_ = true;
  changed_.notify_all();
}

bool TrainerSync::is_lost(const Trainer& trainer) const {
  return !trainer.has_finished && trainer.gone_since &&
         Clock::now() - *trainer.gone_since >= grace_;
}

TrainerSync::TrainerCounts TrainerSync::counts() {
  const Lock lock(mutex_);
  TrainerCounts counts{.trainers = static_cast<int>(trainers_.size())};
  for (const Trainer& trainer : trainers_) {
    counts.connected += trainer.connections > 0 ? 1 : 0;
    counts.finished += trainer.has_finished ? 1 : 0;
    counts.lost += is_lost(trainer) ? 1 : 0;
  }
  return counts;
}

void TrainerSync::wait(Lock& lock, const char* where, Duration timeout,
                       const std::function<bool()>& is_done,
                       const std::function<bool(const Trainer&)>& is_late) {
  constexpr Duration kSlice = 100ms;  // Nothing announces the end of a grace period.
  const TimePoint deadline = Clock::now() + timeout;
  const auto holds_up = [&](const Trainer& trainer) {
    return is_late(trainer) && !trainer.has_finished && !is_lost(trainer);
  };
  while (!is_done()) {
    const auto late = std::find_if(trainers_.begin(), trainers_.end(), holds_up);
    if (late == trainers_.end()) return;
    if (is_stopped_) fail(ErrorKind::kPeerLost, "lost a peer: the server is stopping");
    if (Clock::now() >= deadline) {
      fail(ErrorKind::kTimeout, "waited ", seconds_text(timeout), ' ', where, " for trainer ",
           late - trainers_.begin(),
           late->connections == 0 ? ", which is not connected"
                                  : ". Trainers with unequal numbers of batches must meet at "
                                    "job.barrier() before any other collective");
    }
    changed_.wait_for(lock, kSlice);
  }
}

void TrainerSync::keep_pace(int rank, Pace pace) {
  if (pace_.value_or(pace) != pace) {
    fail(ErrorKind::kMismatch, "trainer ", rank, " is ", pace == Pace::kRound ? "" : "not ",
         "synchronous, unlike earlier pushes. Give all trainers one mode, and change it only ",
         "after a barrier");
  }
  pace_ = pace;
}

void TrainerSync::round(int rank, const std::vector<Update>& push, TableRegistry& registry,
                        Duration timeout) {
  Lock lock(mutex_);
  keep_pace(rank, Pace::kRound);
  Trainer& self = trainers_.at(rank);
  if (self.push != nullptr) fail(ErrorKind::kMismatch, "two clients push as trainer ", rank);
  self.push = &push;
  try {
    wait(
        lock, "in a synchronous step", timeout, [&] { return self.push != &push; },
        [](const Trainer& other) { return other.push == nullptr && !other.is_at_barrier; });
  } catch (...) {
    self.push = nullptr;
    throw;
  }
  if (self.push == &push) {  // This thread is the first to see the round complete.
    std::vector<const std::vector<Update>*> pushes;
    for (const Trainer& trainer : trainers_) {
      if (trainer.push != nullptr) pushes.push_back(trainer.push);
    }
    std::exception_ptr failure;
    try {
      registry.apply_mean(pushes);
    } catch (...) {
      failure = std::current_exception();
    }
    for (Trainer& trainer : trainers_) {
      if (std::exchange(trainer.push, nullptr) != nullptr) trainer.failure = failure;
    }
    changed_.notify_all();
  }
  if (self.failure) std::rethrow_exception(self.failure);
}

void TrainerSync::advance(int rank, const std::function<void()>& apply, std::int64_t staleness,
                          Duration timeout) {
  Lock lock(mutex_);
  keep_pace(rank, Pace::kSlowest);
  lock.unlock();
  apply();
  lock.lock();
  const std::int64_t least = ++trainers_.at(rank).clock - staleness;
  changed_.notify_all();
  wait(
      lock, "at the bound on staleness", timeout, [] { return false; },
      [&](const Trainer& other) { return other.clock < least && !other.is_at_barrier; });
}

void TrainerSync::barrier(int rank, Duration timeout) {
  Lock lock(mutex_);
  Trainer& self = trainers_.at(rank);
  self.is_at_barrier = true;
  changed_.notify_all();
  try {
    wait(
        lock, "at the barrier", timeout, [&] { return !self.is_at_barrier; },
        [](const Trainer& other) { return !other.is_at_barrier; });
  } catch (...) {
    self.is_at_barrier = false;
    throw;
  }
  if (!self.is_at_barrier) return;
  std::int64_t latest = 0;
  for (const Trainer& trainer : trainers_) latest = std::max(latest, trainer.clock);
  for (Trainer& trainer : trainers_) {
    trainer.is_at_barrier = false;
    trainer.clock = latest;
  }
  pace_.reset();
  changed_.notify_all();
}

}  // namespace convoy::ps
