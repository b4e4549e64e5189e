#include "launch/inspect/inspector.h"

#include <fcntl.h>

#include <atomic>
#include <thread>

#include "base/local_socket.h"
#include "base/system.h"
#include "launch/inspect/stack_reader.h"
#include "launch/process/descendants.h"

namespace convoy::launch {
namespace {

constexpr std::size_t kMostInspections = 4;
constexpr std::size_t kMostReaders = 16;
constexpr Duration kTimeForFlightRecords = 5s;

struct Subject {
  RankState state;
  Fd flight_recorder;
};

/// Returns the socket on which the answer will come, or an empty Fd.
Fd ask_flight_recorder(const Worker& worker) {
  if (!worker.flight_recorder()) return {};
  Fd socket(::fcntl(worker.flight_recorder().get(), F_DUPFD_CLOEXEC, 0));
  // An answer that came too late for an earlier question is out of date.
  while (socket && is_readable(socket.get())) {
    if (!receive_local(socket.get())) return {};
  }
  return socket && send_local(socket.get(), "?") ? std::move(socket) : Fd();
}

void read_subject(Subject& subject, const Environment& environment, TimePoint deadline) {
  if (!subject.state.condition.empty()) return;
  read_stacks(subject.state, environment);
  const int socket = subject.flight_recorder.get();
  if (subject.state.is_stopped()) return;
  if (socket < 0 || !wait_readable(socket, deadline)) return;
  if (const auto answer = receive_local(socket))
    subject.state.groups = decode_groups(answer->bytes);
}

std::vector<RankState> read_all(std::vector<Subject> subjects, const Environment& environment) {
  const TimePoint deadline = Clock::now() + kTimeForFlightRecords;
  std::atomic<std::size_t> next = 0;
  std::vector<std::jthread> readers(std::min(subjects.size(), kMostReaders));
  for (std::jthread& reader : readers) {
    reader = std::jthread([&] {
      for (std::size_t index = next++; index < subjects.size(); index = next++)
        read_subject(subjects[index], environment, deadline);
    });
  }
  readers.clear();
  std::vector<RankState> states;
  std::ranges::transform(subjects, std::back_inserter(states), &Subject::state);
  return states;
}

}  // namespace

void Inspector::inspect(bool reads_flight_recorder, Done done) {
  running_.remove_if(
      [](const auto& task) { return task.wait_for(0s) == std::future_status::ready; });
  if (running_.size() >= kMostInspections) return;
  std::vector<Subject> subjects;
  for (const Worker& worker : workers_) {
    if (worker.plan().role == Role::kServer && !worker.has_ended() &&
        condition_of(worker.trainer()) == Condition::kStopped) {
      subjects.push_back(
          {{.server = worker.plan().label, .host = host_name(), .condition = kStoppedCondition},
           Fd()});
    }
    if (worker.plan().role != Role::kWorker) continue;
    RankState state{.rank = worker.rank(), .host = host_name(), .pid = worker.trainer()};
    if (worker.has_ended()) state.condition = "has exited";
    if (const telemetry::Progress* progress = worker.progress())
      state.collectives = static_cast<std::int64_t>(progress->collectives.load());
    subjects.push_back(
        {std::move(state), reads_flight_recorder ? ask_flight_recorder(worker) : Fd()});
  }
  running_.push_back(std::async(
      std::launch::async, [this, subjects = std::move(subjects), done = std::move(done)]() mutable {
        loop_.post([done, states = read_all(std::move(subjects), environment_)] { done(states); });
      }));
}

}  // namespace convoy::launch
