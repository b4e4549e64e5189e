#include "launch/process/reaper.h"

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
       "the reaper process was killed or does not answer; its workers are ended");
}

WireWriter request(ReaperRequest kind) { return WireWriter().integer(static_cast<int>(kind)); }

}  // namespace

Reaper::Reaper(const Revoker& revoke) {
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, exits could not be waited for.
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  auto [ours, theirs] = local_socket_pair();
  Pipe pipe = make_pipe();
  pid_ = ::fork();
  if (pid_ < 0) fail_errno("cannot start the reaper process");
  if (pid_ == 0) {
    ours.reset();
    pipe.read.reset();
    run_reaper(std::move(theirs), std::move(pipe.write), revoke);
  }
  requests_ = std::move(ours);
  exits_ = std::move(pipe.read);
  set_nonblocking(exits_.get());
}

Reaper::~Reaper() {
  requests_.reset();
  exits_.reset();
  ::kill(pid_, SIGCONT);
  int status = 0;
  TEMP_FAILURE_RETRY(::waitpid(pid_, &status, 0));  // Its own clean-up has a deadline.
  if (status != 0) kill_descendants();
}

std::int64_t Reaper::ask(std::string_view request, const std::vector<int>& descriptors) {
  if (!send_local(requests_.get(), request, descriptors) ||
      !wait_readable(requests_.get(), Clock::now() + 60s))
    fail_gone();
  const auto answer = receive_local(requests_.get());
  if (!answer) fail_gone();
  return WireReader(answer->bytes).integer();
}

pid_t Reaper::spawn(const protocol::ProcessSpec& spec, const Fd& out, const Fd& err) {
  const Fd file = spec.write();
  const auto pid = static_cast<pid_t>(
      ask(request(ReaperRequest::kSpawn).bytes(), {file.get(), out.get(), err.get()}));
  if (pid < 0) fail(ErrorKind::kSystem, "cannot start a process: ", errno_text(-pid));
  return pid;
}

bool Reaper::adopt(pid_t pid) {
  return ask(request(ReaperRequest::kAdopt).integer(pid).bytes(), {}) != 0;
}

void Reaper::keep(pid_t group) {
  if (!send_local(requests_.get(), request(ReaperRequest::kKeep).integer(group).bytes()))
    fail_gone();
}

void Reaper::signal_workers(int signal) {
  if (!send_local(requests_.get(), request(ReaperRequest::kSignal).integer(signal).bytes()))
    fail_gone();
}

void Reaper::watch_lease(std::int64_t lease) {
  if (!send_local(requests_.get(), request(ReaperRequest::kWatchLease).integer(lease).bytes()))
    fail_gone();
}

void Reaper::stop_all(int signal, Duration grace, const std::vector<pid_t>& spared) {
  WireWriter message =
      request(ReaperRequest::kStop).integer(signal).integer(grace.count()).count(spared.size());
  for (const pid_t worker : spared) message.integer(worker);
  if (!send_local(requests_.get(), message.bytes())) fail_gone();
}

std::optional<ExitStatus> Reaper::next_exit() {
  ExitStatus status;
  const ssize_t got = TEMP_FAILURE_RETRY(::read(exits_.get(), &status, sizeof status));
  if (got == 0) fail_gone();
  return got > 0 ? std::optional(status) : std::nullopt;
}

}  // namespace convoy::launch
