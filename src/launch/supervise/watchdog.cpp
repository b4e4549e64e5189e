#include "launch/supervise/watchdog.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <filesystem>

#include "base/text.h"
#include "launch/process/descendants.h"

namespace convoy::launch {
namespace {

using telemetry::WorkerPhase;

constexpr Duration kLook = 100ms;
/// Reading the counters of all threads is too slow for every look.
constexpr Duration kLookAtThreads = 500ms;
constexpr Duration kTimeForStacks = 1s;
constexpr Duration kPatienceWhenStopped = 5s;
constexpr Duration kPatienceInAStep = 60s;
constexpr Duration kPatienceElsewhere = 30min;
/// Imports are slow and silent, so for this long the use of the processor counts as progress.
constexpr Duration kStartUp = 2min;
constexpr int kTimesTheLongest = 10;

/// Counts output, and also what Gloo sends. Torch's store answers NCCL's monitor every second even
/// while the job hangs, so the threads of those two are left out.
std::uint64_t bytes_written_by(pid_t pid) {
  namespace fs = std::filesystem;
  std::uint64_t bytes = 0;
  std::error_code gone;
  for (fs::directory_iterator thread(concat("/proc/", pid, "/task"), gone);
       !gone && thread != fs::directory_iterator(); thread.increment(gone)) {
    const std::string name = read_file(thread->path() / "comm").value_or("");
    if (name.starts_with("pt_tcpstore") || name.starts_with("pt_nccl")) continue;
    const auto lines = split(read_file(thread->path() / "io").value_or(""), '\n');
    if (lines.size() > 1)
      bytes += parse_integer(lines[1].substr(lines[1].find(':') + 1)).value_or(0);
  }
  return bytes;
}

/// Coarse, so that the few wake-ups of a wait do not count.
std::uint64_t work_done_by(pid_t pid) {
  const std::string fields = read_file(concat("/proc/", pid, "/schedstat")).value_or("");
  return std::chrono::nanoseconds(parse_integer(fields.substr(0, fields.find(' '))).value_or(0)) /
         250ms;
}

}  // namespace

void Watchdog::start(bool is_live) {
  is_live_ = is_live;
  if (limit_ ? *limit_ > 0s : is_live) timer_.after(kLook, [this] { poll(); });
}

void Watchdog::stop() {
  timer_.cancel();
  watches_.clear();
}

void Watchdog::poll() {
  std::map<pid_t, Watch> earlier = std::exchange(watches_, {});
  for (Worker& worker : workers_) {
    if (worker.plan().role == Role::kWorker && !worker.has_ended()) {
      observe(worker, watches_[worker.pid()] = earlier[worker.pid()]);
    }
  }
  if (!is_live_) check_all_quiet();
  timer_.after(kLook, [this] { poll(); });
}

void Watchdog::observe(Worker& worker, Watch& watch) {
  if (watch.since_abort) {
    *watch.since_abort += kLook;
    if (*watch.since_abort >= kTimeForStacks) ::kill(-worker.pid(), SIGKILL);
    return;
  }
  const telemetry::Progress* progress = worker.progress();
  std::uint64_t mark = progress != nullptr ? progress->ticks.load() : 0;
  watch.age += kLook;
  if (!is_live_ && watch.age < kStartUp) mark += work_done_by(worker.trainer());
  if (!is_live_) {
    if (watch.age % kLookAtThreads == 0s || *limit_ < 2 * kLookAtThreads)
      watch.written = bytes_written_by(worker.trainer());
    mark += worker.output_bytes() + watch.written;
    if (progress != nullptr) mark += progress->collectives + progress->accounting.read().steps;
  }
  if (std::exchange(watch.mark, mark) != mark) {
    longest_[watch.phase] = std::max(longest_[watch.phase], std::exchange(watch.quiet, {}));
    watch.phase = progress != nullptr ? progress->phase.load() : WorkerPhase::kSettingUp;
    watch.stopped = {};
    return;
  }
  watch.quiet += kLook;
  watch.stopped =
      condition_of(worker.trainer()) == Condition::kStopped ? watch.stopped + kLook : 0s;
  if (watch.stopped >= limit_.value_or(kPatienceWhenStopped)) {
    kill_hung(worker, "was stopped for " + seconds_text(watch.stopped));
  } else if (is_live_ && watch.quiet >= patience_for(watch.phase)) {
    // In case it was only slow, its replacement gets twice as long.
    longest_[watch.phase] = watch.quiet * 2 / kTimesTheLongest;
    kill_hung(worker, "made no progress for " + seconds_text(watch.quiet));
  }
}

Duration Watchdog::patience_for(WorkerPhase phase) const {
  if (phase == WorkerPhase::kStoring || phase == WorkerPhase::kLeft ||
      phase == WorkerPhase::kFinished)
    return Duration::max();
  const bool is_start = phase == WorkerPhase::kSettingUp;
  if (limit_ && !is_start) return *limit_;
  const auto longest = longest_.find(phase);
  return std::max(phase == WorkerPhase::kStep || phase == WorkerPhase::kWaiting
                      ? kPatienceInAStep
                      : kPatienceElsewhere,
                  longest == longest_.end() ? 0s : kTimesTheLongest * longest->second);
}

/// In a script without `job.steps`, single ranks may be quiet, so the job hangs only if all are.
/// The culprit is then the rank that has entered the fewest collectives, where those are counted.
void Watchdog::check_all_quiet() {
  const auto is_quiet = [this](const auto& entry) {
    return !entry.second.since_abort && entry.second.quiet >= *limit_ && entry.second.stopped == 0s;
  };
  if (!std::ranges::all_of(watches_, is_quiet)) return;
  const auto collectives = [](const Worker& worker) {
    return worker.progress() != nullptr ? worker.progress()->collectives.load() : 0;
  };
  std::multimap<std::uint64_t, Worker*> by_count;
  for (Worker& worker : workers_) {
    if (watches_.contains(worker.pid())) by_count.emplace(collectives(worker), &worker);
  }
  for (const auto& [count, worker] : by_count) {
    if (count > by_count.begin()->first) break;
    const bool is_known = by_count.size() == 1 || count < by_count.rbegin()->first;
    kill_hung(*worker, concat("made no progress for ", seconds_text(*limit_),
                              is_known ? "" : ", like all the workers of its node,"));
  }
}

void Watchdog::kill_hung(Worker& worker, const std::string& finding) {
  watches_[worker.pid()].since_abort = 0s;
  worker.note_kill_reason(concat(finding, " and was killed. Its stacks are in ", log_directory_,
                                 '/', worker.plan().log_name));
  const rlimit no_core{};
  ::prlimit(worker.trainer(), RLIMIT_CORE, &no_core, nullptr);
  ::kill(worker.trainer(), SIGABRT);  // Python's fault handler, or Convoy's, prints the stacks.
  ::kill(worker.trainer(), SIGCONT);
}

}  // namespace convoy::launch
