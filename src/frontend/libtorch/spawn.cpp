#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <c10/util/Backtrace.h>
#include <convoy/spawn.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <deque>
#include <thread>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/system.h"
#include "telemetry/cause.h"
#include "train/comm/join.h"

namespace convoy::detail {
namespace {

// A worker writes one of these to its pipe, and then its result or its error.
constexpr char kResult = 'R';
constexpr char kFailure = 'F';

int report_fd = -1;  // In a worker.

[[noreturn]] void report_and_exit(char mark, const std::string& body) {
  std::fflush(nullptr);
  const bool sent = write_all(report_fd, {&mark, 1}) && write_all(report_fd, body);
  ::_exit(sent && mark == kResult ? 0 : 1);
}

[[noreturn]] void report_uncaught() {
  std::string what = "std::terminate was called";
  try {
    if (const auto error = std::current_exception()) std::rethrow_exception(error);
  } catch (const c10::Error& error) {
    what = error.what_without_backtrace();
  } catch (const std::exception& error) {
    what = error.what();
  } catch (...) {
    what = "an exception of an unknown type";
  }
  report_and_exit(kFailure, concat(what, '\n', c10::get_backtrace(1)));
}

[[noreturn]] void run_worker(const std::function<std::string()>& work, const Environment& variables,
                             pid_t parent) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) ::_exit(1);
  ::setpgid(0, 0);
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
  std::set_terminate(report_uncaught);
  // On a new thread nothing catches an exception, so the stack still stands when it is reported.
  // That thread also gets OpenMP workers of its own; the parent's did not survive the fork.
  std::thread([&] {
    const auto threads = parse_integer(split(variables.at("OMP_NUM_THREADS"), ',').at(0));
    at::set_num_threads(static_cast<int>(std::max<std::int64_t>(1, threads.value_or(1))));
    report_and_exit(kResult, work());
  }).join();
  std::abort();
}

class Worker {
 public:
  Worker(const std::function<std::string()>& work, const Environment& variables) {
    Pipe pipe = make_pipe();
    const pid_t parent = ::getpid();
    std::fflush(nullptr);
    pid_ = ::fork();
    if (pid_ < 0) fail_errno("cannot start a worker");
    if (pid_ == 0) {
      report_fd = pipe.write.get();
      run_worker(work, variables, parent);
    }
    pipe_ = std::move(pipe.read);
    set_nonblocking(pipe_.get());
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// The worker is reaped only here, so until now its id could not pass to another process.
  ~Worker() {
    ::kill(-pid_, SIGKILL);
    ::kill(pid_, SIGKILL);
    TEMP_FAILURE_RETRY(::waitpid(pid_, nullptr, 0));
  }

  /// Takes what the worker has written, and notices its end.
  void update() {
    siginfo_t info{};
    ::waitid(P_PID, static_cast<id_t>(pid_), &info, WEXITED | WNOHANG | WNOWAIT);
    std::array<char, 1 << 16> block{};
    ssize_t got = 0;
    while (pipe_ && (got = ::read(pipe_.get(), block.data(), block.size())) > 0) {
      report_.append(block.data(), static_cast<std::size_t>(got));
    }
    if (got == 0) pipe_.reset();
    if (info.si_pid == 0) return;
    status_ = info.si_code == CLD_EXITED ? W_EXITCODE(info.si_status, 0) : info.si_status;
  }

  [[nodiscard]] int fd() const { return pipe_.get(); }
  [[nodiscard]] bool succeeded() const { return status_ == 0 && report_.starts_with(kResult); }
  [[nodiscard]] std::string result() const { return report_.substr(1); }
  [[nodiscard]] std::optional<std::string> failure() const {
    if (!status_ || succeeded()) return std::nullopt;
    if (report_.starts_with(kFailure)) return "failed: " + report_.substr(1);
    return describe_exit(*status_) + " before it returned";
  }

 private:
  pid_t pid_;
  Fd pipe_;
  std::string report_;
  std::optional<int> status_;
};

int default_count() {
  // Asking CUDA here would spoil it for the workers, so a short-lived child asks.
  const auto answer = spawn_workers([] { return concat(int{at::accelerator::deviceCount()}); }, 1);
  const auto devices = static_cast<int>(parse_integer(answer[0]).value_or(0));
  return devices > 0 ? devices : usable_cpu_count();
}

}  // namespace

std::vector<std::string> spawn_workers(const std::function<std::string()>& work, int nprocs) {
  if (train::has_joined()) fail_invalid("call convoy::spawn before convoy::init, not after it");
  const train::SpawnPlan plan(nprocs == -1 ? default_count() : nprocs, {}, current_environment());
  std::deque<Worker> workers;
  for (const auto& variables : plan.variables()) workers.emplace_back(work, variables);

  std::optional<WorkerError> bystander;
  TimePoint give_up = TimePoint::max();
  while (!std::ranges::all_of(workers, &Worker::succeeded)) {
    std::vector<pollfd> pipes;
    pipes.reserve(workers.size());
    for (const auto& worker : workers) pipes.push_back({worker.fd(), POLLIN, 0});
    ::poll(pipes.data(), pipes.size(), static_cast<int>(kWaitSlice / 1ms));
    bool running = false;
    for (int rank = 0; auto& worker : workers) {
      worker.update();
      if (const auto failure = worker.failure()) {
        const WorkerError error(rank, concat("rank ", rank, ' ', *failure));
        if (!telemetry::blames_a_peer(*failure)) throw WorkerError(error);
        if (!bystander) bystander = error;
        give_up = std::min(give_up, Clock::now() + telemetry::kWaitForCause);
      } else if (!worker.succeeded()) {
        running = true;
      }
      ++rank;
    }
    if (bystander && (!running || Clock::now() > give_up)) throw WorkerError(*bystander);
  }
  std::vector<std::string> results;
  std::ranges::transform(workers, std::back_inserter(results), &Worker::result);
  return results;
}

std::string pack_tensor(const at::Tensor& tensor) {
  std::string bytes;
  if (!tensor.defined()) return bytes;
  const at::Tensor values = tensor.detach().cpu().to_dense().resolve_conj().contiguous();
  pack(values.scalar_type(), bytes);
  pack(values.sizes().vec(), bytes);
  return bytes.append(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
}

at::Tensor unpack_tensor(const std::string& bytes) {
  if (bytes.empty()) return {};
  const char* cursor = bytes.data();
  const auto type = unpack<at::ScalarType>(cursor);
  at::Tensor tensor = at::empty(unpack<std::vector<std::int64_t>>(cursor), type);
  std::copy_n(cursor, tensor.nbytes(), static_cast<char*>(tensor.data_ptr()));
  return tensor;
}

}  // namespace convoy::detail
