#include "launch/process/guardian.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/local_socket.h"
#include "base/wire.h"
#include "launch/process/descendants.h"

namespace convoy::launch {
namespace {

[[noreturn]] void fail_gone() {
  fail(ErrorKind::kSystem,
       "the guardian process was killed or does not answer; its workers are ended");
}

WireWriter order(Order kind) { return WireWriter().integer(static_cast<int>(kind)); }

}  // namespace

Guardian::Guardian(const Revoker& revoke) {
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, exits could not be waited for.
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  auto [ours, theirs] = local_socket_pair();
  Pipe pipe = make_pipe();
  pid_ = ::fork();
  if (pid_ < 0) fail_errno("cannot start the guardian process");
  if (pid_ == 0) {
    ours.reset();
    pipe.read.reset();
    run_guardian(std::move(theirs), std::move(pipe.write), revoke);
  }
  orders_ = std::move(ours);
  tidings_ = std::move(pipe.read);
  set_nonblocking(tidings_.get());
}

Guardian::~Guardian() {
  orders_.reset();
  tidings_.reset();
  ::kill(pid_, SIGCONT);
  int status = 0;
  TEMP_FAILURE_RETRY(::waitpid(pid_, &status, 0));  // Its own clean-up has a deadline.
  if (status != 0) kill_descendants();
}

Fd describe_start(const std::vector<std::string>& command, const Environment& environment,
                  const std::vector<int>& cpus) {
  WireWriter description;
  description.count(command.size());
  for (const auto& word : command) description.text(word);
  description.count(environment.size());
  for (const auto& [name, value] : environment) description.text(concat(name, '=', value));
  description.count(cpus.size());
  for (const int cpu : cpus) description.integer(cpu);

  Fd file(::memfd_create("convoy-spawn", MFD_CLOEXEC));
  if (!file || !write_all(file.get(), description.bytes())) fail_errno("cannot describe a worker");
  return file;
}

std::int64_t Guardian::ask(std::string_view order, const std::vector<int>& descriptors) {
  if (!send_local(orders_.get(), order, descriptors) ||
      !wait_readable(orders_.get(), Clock::now() + 60s))
    fail_gone();
  const auto answer = receive_local(orders_.get());
  if (!answer) fail_gone();
  return WireReader(answer->bytes).integer();
}

pid_t Guardian::spawn(const std::vector<std::string>& command, const Environment& environment,
                      const std::vector<int>& cpus, const Fd& out, const Fd& err) {
  const Fd file = describe_start(command, environment, cpus);
  const auto pid =
      static_cast<pid_t>(ask(order(Order::kSpawn).bytes(), {file.get(), out.get(), err.get()}));
  if (pid < 0) fail(ErrorKind::kSystem, "cannot start a process: ", errno_text(-pid));
  return pid;
}

bool Guardian::adopt(pid_t pid) { return ask(order(Order::kAdopt).integer(pid).bytes(), {}) != 0; }

void Guardian::signal_workers(int signal) {
  if (!send_local(orders_.get(), order(Order::kSignal).integer(signal).bytes())) fail_gone();
}

void Guardian::entrust(std::int64_t lease) {
  if (!send_local(orders_.get(), order(Order::kEntrust).integer(lease).bytes())) fail_gone();
}

void Guardian::stop_all(int signal, Duration grace, const std::vector<pid_t>& spared) {
  WireWriter message =
      order(Order::kStop).integer(signal).integer(grace.count()).count(spared.size());
  for (const pid_t worker : spared) message.integer(worker);
  if (!send_local(orders_.get(), message.bytes())) fail_gone();
}

std::optional<Tidings> Guardian::next_tidings() {
  Tidings tidings;
  const ssize_t got = TEMP_FAILURE_RETRY(::read(tidings_.get(), &tidings, sizeof tidings));
  if (got == 0) fail_gone();
  return got > 0 ? std::optional(tidings) : std::nullopt;
}

}  // namespace convoy::launch
