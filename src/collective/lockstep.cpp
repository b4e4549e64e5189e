#include "collective/lockstep.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstring>

#include "base/error.h"
#include "base/interrupt.h"
#include "collective/segment.h"

namespace convoy::collective {
namespace {

// Two cache lines, since processors prefetch the neighbouring one.
constexpr std::size_t kApart = 128;
constexpr int kSpins = 256;
// An idle core takes long to wake, more so in a virtual machine. Yielding keeps it awake through
// the usual lag between ranks, and costs other threads nothing.
constexpr Duration kYieldFor = 2ms;
constexpr Duration kYieldWhenCrowdedFor = 100us;

enum class Presence : std::uint8_t { kComing, kPresent, kLeft };
enum class ErrorState : std::uint8_t { kNone, kBeingWritten, kWritten };

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

struct Lockstep::MemberState {
  // One cache line, so that a peer learns of the step and of the call in one transfer.
  alignas(kApart) std::atomic<std::uint64_t> step;
  std::array<Call, 2> calls;

  // Held for as long as the member lives. The kernel releases a robust mutex at the very start of
  // an exit; a socket or a pidfd tells only after the memory is torn down, and forked children,
  // such as data loaders, keep a socket open.
  alignas(kApart) pthread_mutex_t alive;
  std::atomic<Presence> presence;
};

struct Lockstep::SharedState {
  alignas(kApart) std::atomic<std::uint32_t> wake_count;
  std::atomic<std::uint32_t> sleepers;

  alignas(kApart) std::atomic<std::uint64_t> tickets;

  alignas(kApart) std::atomic<ErrorState> error_state;
  ErrorKind kind;
  std::array<char, 1024> message;
};

std::size_t Lockstep::memory_needed(std::size_t members) {
  return sizeof(SharedState) + members * sizeof(MemberState);
}

Lockstep::Lockstep(std::byte* memory, int member, std::vector<int> ranks)
    : shared_(reinterpret_cast<SharedState*>(memory)),
      states_(reinterpret_cast<MemberState*>(memory + sizeof(SharedState))),
      member_(member),
      ranks_(std::move(ranks)),
      crowded_(ranks_.size() > std::thread::hardware_concurrency()),
      owner_(::getpid()) {
  // The mutex belongs to a thread, and the caller's may end before the group does.
  std::promise<void> present;
  const auto is_present = present.get_future();
  liveness_thread_ = std::make_unique<std::thread>(
      [this, present = std::move(present)]() mutable { hold_presence(present); });
  is_present.wait();
}

Lockstep::~Lockstep() {
  if (::getpid() != owner_) {  // A forked child has no liveness thread, and is no member.
    [[maybe_unused]] const auto* not_ours = liveness_thread_.release();
    return;
  }
  leave_.set_value();
  liveness_thread_->join();
}

void Lockstep::hold_presence(std::promise<void>& present) {
  const auto leaving = leave_.get_future();
  MemberState& own = states_[member_];
  pthread_mutexattr_t attributes;
  ::pthread_mutexattr_init(&attributes);
  ::pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  ::pthread_mutex_init(&own.alive, &attributes);
  ::pthread_mutexattr_destroy(&attributes);
  ::pthread_mutex_lock(&own.alive);
  own.presence = Presence::kPresent;
  present.set_value();

  leaving.wait();
  own.presence = Presence::kLeft;
  ::pthread_mutex_unlock(&own.alive);
  wake_sleepers();
}

void Lockstep::check_usable() const {
  if (failure_) std::rethrow_exception(failure_);
  if (shared_->error_state == ErrorState::kWritten)
    throw Error(shared_->kind, shared_->message.data());
}

void Lockstep::begin(const Call& call, Duration timeout) {
  call_ = call;
  timeout_ = timeout;
  states_[member_].calls[next_parity()] = call;
  advance();
  for (std::size_t other = 1; other < ranks_.size(); ++other) {
    if (call_of(other).matches(call_of(0))) continue;
    try {
      fail_mismatch(ranks_[0], call_of(0), ranks_[other], call_of(other));
    } catch (const Error&) {
      failure_ = std::current_exception();
      throw;
    }
  }
}

const Call& Lockstep::call_of(std::size_t member) const { return states_[member].calls[step_ % 2]; }

void Lockstep::advance() {
  states_[member_].step.store(++step_);
  if (all_arrived()) {
    // The store and the loads are sequentially consistent, so the last to arrive always gets here.
    if (shared_->sleepers.load() != 0) wake_sleepers();
    return;
  }
  try {
    wait_for_all();
  } catch (const Error& error) {
    failure_ = std::current_exception();
    abandon(error);
    throw;
  } catch (...) {
    const Error interrupted(ErrorKind::kPeerLost, concat("lost a peer: rank ", ranks_[member_],
                                                         " was interrupted in ", describe(call_)));
    failure_ = std::make_exception_ptr(interrupted);
    abandon(interrupted);
    throw;
  }
}

std::optional<std::size_t> Lockstep::take_part(std::size_t parts) {
  const std::uint64_t part = shared_->tickets++ - first_ticket_;
  if (part < parts) return part;
  first_ticket_ += parts + ranks_.size();  // Each member also takes one ticket past the end.
  return std::nullopt;
}

bool Lockstep::all_arrived() const {
  for (std::size_t member = 0; member < ranks_.size(); ++member) {
    if (states_[member].step.load() < step_) return false;
  }
  return true;
}

void Lockstep::wait_for_all() {
  for (int spin = crowded_ ? kSpins : 0; spin < kSpins; ++spin) {
    relax();
    if (all_arrived()) return;
  }
  for (const TimePoint until = Clock::now() + (crowded_ ? kYieldWhenCrowdedFor : kYieldFor);
       Clock::now() < until;) {
    ::sched_yield();
    if (all_arrived()) return;
  }
  sleep_until_all_arrive();
}

void Lockstep::sleep_until_all_arrive() {
  const TimePoint deadline = Clock::now() + timeout_;
  const timespec slice{.tv_sec = 0, .tv_nsec = std::chrono::nanoseconds(kWaitSlice).count()};
  while (true) {
    const std::uint32_t wakes = shared_->wake_count.load();
    ++shared_->sleepers;
    if (!all_arrived())
      ::syscall(SYS_futex, &shared_->wake_count, FUTEX_WAIT, wakes, &slice, nullptr, 0);
    --shared_->sleepers;
    if (all_arrived()) return;
    check_peers(deadline);
    check_interrupt();
  }
}

void Lockstep::check_peers(TimePoint deadline) {
  if (shared_->error_state == ErrorState::kWritten && !all_arrived()) check_usable();
  std::vector<int> late;
  for (std::size_t member = 0; member < ranks_.size(); ++member) {
    MemberState& peer = states_[member];
    if (peer.step.load() < step_) late.push_back(ranks_[member]);
    if (peer.presence == Presence::kComing) continue;
    const int state = ::pthread_mutex_trylock(&peer.alive);
    if (state == EBUSY) continue;
    if (state == 0 || state == EOWNERDEAD) ::pthread_mutex_unlock(&peer.alive);
    if (all_arrived()) return;  // The peer finished this step before it left.
    fail_peer_lost(ranks_[member],
                   concat(peer.presence == Presence::kLeft ? "left the group" : "has ended",
                          " while rank ", ranks_[member_], " waited in ", describe(call_)));
  }
  if (!late.empty() && Clock::now() >= deadline) {
    fail(ErrorKind::kTimeout, "rank ", join(late, ", "), " did not reach ", describe(call_),
         " within ", seconds_text(timeout_),
         ". Look at what it is doing, or give the group a longer timeout");
  }
}

void Lockstep::abandon(const Error& error) {
  ErrorState expected = ErrorState::kNone;
  if (!shared_->error_state.compare_exchange_strong(expected, ErrorState::kBeingWritten)) return;
  shared_->kind = error.kind();
  std::strncpy(shared_->message.data(), error.what(), shared_->message.size() - 1);
  shared_->error_state = ErrorState::kWritten;
  wake_sleepers();
}

void Lockstep::wake_sleepers() {
  ++shared_->wake_count;
  ::syscall(SYS_futex, &shared_->wake_count, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace convoy::collective
