#include "ps/trainer_sync.h"

namespace convoy::ps {
namespace {

template <typename... Parts>
std::exception_ptr failure_of(ErrorKind kind, const Parts&... parts) {
  return std::make_exception_ptr(Error(kind, concat(parts...)));
}

}  // namespace

void TrainerSync::connect(int rank, int trainers, const Greeting& greeting) {
  Lock lock(mutex_);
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
    replacements_ = 0;
  }
  Waits ended;
  if (greeting.is_replacement) replace(rank, ended);
  Trainer& trainer = trainers_.at(rank);
  if (is_lost(trainer) || trainer.has_finished) {  // The others have not waited for it.
    for (const Trainer& other : trainers_) trainer.clock = std::max(trainer.clock, other.clock);
  }
  ++trainer.connections;
  if (greeting.is_replay) ++trainer.watching;
  trainer.has_finished = false;
  trainer.keeps_log = greeting.keeps_log;
  trainer.gone_since.reset();
  review(lock, std::move(ended));
}

void TrainerSync::replace(int rank, Waits& ended) {
  Trainer& trainer = trainers_.at(rank);
  const bool has_epoch = trainer.progress.has_begun_epoch();
  if (!has_epoch || pace_ == Pace::kRound) {
    fail(ErrorKind::kPeerLost, "lost a peer: trainer ", rank, " cannot be replaced alone, since ",
         has_epoch ? "the job is synchronous" : "this server was restarted in its epoch");
  }
  end(ended, [&](Wait& wait) {
    if (wait.rank == rank) wait.outcome.failure = failure_of(ErrorKind::kPeerLost, "replaced");
    return wait.rank == rank;
  });
  trainer.progress.begin_repeats();
  trainer.is_behind = true;
  ++replacements_;
}

void TrainerSync::disconnect(int rank, const Greeting& greeting) {
  const Lock lock(mutex_);
  Trainer& trainer = trainers_.at(rank);
  if (greeting.is_replay) --trainer.watching;
  if (--trainer.connections == 0) trainer.gone_since = Clock::now();
}

void TrainerSync::finish(int rank) {
  Lock lock(mutex_);
  trainers_.at(rank).has_finished = true;
  review(lock);
}

void TrainerSync::end_grace() {
  const Lock lock(mutex_);
  grace_ = 0s;
}

void TrainerSync::stop() {
  Waits ended;  // Destroyed after the lock, since a wait may own a connection.
  const Lock lock(mutex_);
  end(ended, [](Wait&) { return true; });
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

bool TrainerSync::holds_up(const Trainer& trainer, const Wait& wait) const {
  if (trainer.has_finished) return false;
  const bool will_be_replaced = trainer.keeps_log && trainer.watching == 0 && grace_ > 0s;
  if (trainer.is_at_barrier) return will_be_replaced && wait.kind == Wait::Kind::kBarrier;
  if (wait.kind == Wait::Kind::kStaleness) {
    const bool is_away = trainer.progress.is_repeating() || will_be_replaced;
    return trainer.clock < wait.least_clock && !is_away && !is_lost(trainer);
  }
  if (wait.kind == Wait::Kind::kRound && trainer.is_in_round) return false;
  return (trainer.keeps_log && grace_ > 0s) || !is_lost(trainer);
}

std::optional<std::size_t> TrainerSync::late_for(const Wait& wait) const {
  const auto late =
      std::ranges::find_if(trainers_, [&](const Trainer& other) { return holds_up(other, wait); });
  return late == trainers_.end() ? std::nullopt : std::optional(late - trainers_.begin());
}

void TrainerSync::keep_pace(int rank, Pace pace) {
  if (pace_.value_or(pace) != pace) {
    fail(ErrorKind::kMismatch, "trainer ", rank, " is ", pace == Pace::kRound ? "" : "not ",
         "synchronous, unlike earlier pushes. Give all trainers one mode, and change it only ",
         "after a barrier");
  }
  pace_ = pace;
}

void TrainerSync::round(int rank, std::shared_ptr<const Push> push, Duration timeout, Done done) {
  Lock lock(mutex_);
  keep_pace(rank, Pace::kRound);
  if (std::exchange(trainers_.at(rank).is_in_round, true))
    fail(ErrorKind::kMismatch, "two clients push as trainer ", rank);
  waits_.push_back({Wait::Kind::kRound, rank, timeout, std::move(done), std::move(push)});
  review(lock);
}

void TrainerSync::advance(int rank, const Push& push, std::int64_t staleness, Duration timeout,
                          Done done) {
  Lock lock(mutex_);
  keep_pace(rank, Pace::kSlowest);
  lock.unlock();
  registry_.apply(push);
  lock.lock();
  waits_.push_back({Wait::Kind::kStaleness, rank, timeout, std::move(done), nullptr,
                    ++trainers_.at(rank).clock - staleness});
  review(lock);
}

void TrainerSync::barrier(int rank, const std::string& note, Duration timeout, Done done) {
  Lock lock(mutex_);
  Trainer& self = trainers_.at(rank);
  if (self.progress.arrive_at_barrier()) {
    extend_waits();
    lock.unlock();
    return done({});
  }
  self.is_behind = false;
  self.is_at_barrier = true;
  if (rank == 0) note_ = note;
  waits_.push_back({Wait::Kind::kBarrier, rank, timeout, std::move(done)});
  review(lock);
}

/// A replacement is far behind, so the others wait for as long as it gets on.
void TrainerSync::extend_waits() {
  for (Wait& wait : waits_) wait.deadline = Clock::now() + wait.timeout;
}

bool TrainerSync::is_repeat(int rank) {
  const Lock lock(mutex_);
  Trainer& self = trainers_.at(rank);
  if (self.is_behind) extend_waits();
  const bool was_repeating = self.progress.is_repeating();
  if (self.progress.count_change()) return true;
  if (was_repeating) {
    for (const Trainer& other : trainers_) self.clock = std::max(self.clock, other.clock);
  }
  return false;
}

void TrainerSync::begin_epoch(int rank, std::int64_t loop, std::int64_t epoch) {
  const Lock lock(mutex_);
  if (trainers_.at(rank).progress.begin_epoch(loop, epoch)) return;
  fail(ErrorKind::kPeerLost, "lost a peer: the replacement of trainer ", rank,
       " is past the epoch in which that was lost");
}

void TrainerSync::end(Waits& ended, const std::function<bool(Wait&)>& has_ended) {
  for (auto next = waits_.begin(); next != waits_.end();) {
    const auto wait = next++;
    if (!has_ended(*wait)) continue;
    if (wait->kind == Wait::Kind::kRound) trainers_.at(wait->rank).is_in_round = false;
    if (wait->kind == Wait::Kind::kBarrier) trainers_.at(wait->rank).is_at_barrier = false;
    ended.splice(ended.end(), waits_, wait);
  }
}

void TrainerSync::finish_round(Waits& ended) {
  std::vector<const Push*> pushes(trainers_.size());
  for (const Wait& wait : waits_) {
    if (wait.kind == Wait::Kind::kRound) pushes.at(wait.rank) = wait.push.get();
  }
  std::erase(pushes, nullptr);
  Outcome outcome;
  try {
    outcome.squares = registry_.apply_round(pushes);
  } catch (...) {
    outcome.failure = std::current_exception();
  }
  end(ended, [&](Wait& wait) {
    if (wait.kind == Wait::Kind::kRound) wait.outcome = outcome;
    return wait.kind == Wait::Kind::kRound;
  });
}

void TrainerSync::finish_barrier(Waits& ended) {
  end(ended, [&](Wait& wait) {
    wait.outcome = {.note = note_, .replacements = replacements_};
    return wait.kind == Wait::Kind::kBarrier;
  });
  const std::int64_t latest = std::ranges::max(trainers_, {}, &Trainer::clock).clock;
  for (Trainer& trainer : trainers_) {
    trainer.clock = latest;
    trainer.progress.pass_barrier();
  }
  note_.clear();
  pace_.reset();
}

void TrainerSync::review(Lock& lock, Waits ended) {
  const auto is_complete = [this](Wait::Kind kind) {
    const auto first = std::ranges::find(waits_, kind, &Wait::kind);
    return first != waits_.end() && !late_for(*first);
  };
  if (is_complete(Wait::Kind::kRound)) finish_round(ended);
  if (is_complete(Wait::Kind::kBarrier)) finish_barrier(ended);
  // The waits for the same clock, or for a later one, are held up by the same trainer.
  std::int64_t slowest = INT64_MAX;
  end(ended, [&](Wait& wait) {
    if (wait.kind != Wait::Kind::kStaleness || wait.least_clock > slowest) return false;
    const std::optional<std::size_t> late = late_for(wait);
    if (late) slowest = trainers_[*late].clock;
    return !late;
  });
  lock.unlock();
  for (const Wait& wait : ended) wait.done(wait.outcome);
}

void TrainerSync::tick() {
  constexpr std::array kPlaces{"in a synchronous step", "at the bound on staleness",
                               "at the barrier"};
  Lock lock(mutex_);
  Waits ended;
  end(ended, [&](Wait& wait) {
    const auto late = Clock::now() >= wait.deadline ? late_for(wait) : std::nullopt;
    if (!late) return false;
    wait.outcome.failure =
        failure_of(ErrorKind::kTimeout, "waited ", seconds_text(wait.timeout), ' ',
                   kPlaces.at(static_cast<std::size_t>(wait.kind)), " for trainer ", *late,
                   trainers_[*late].connections == 0
                       ? ", which is not connected"
                       : ". Trainers with unequal numbers of batches must meet at "
                         "job.barrier() before any other collective");
    return true;
  });
  review(lock, std::move(ended));
}

}  // namespace convoy::ps
