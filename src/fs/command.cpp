#include "fs/command.h"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <thread>

#include "base/argv.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/interrupt.h"
#include "fs/retry.h"
#include "fs/task_group.h"

namespace convoy::fs {
namespace {

constexpr std::size_t kKeptErrors = std::size_t{1} << 20;
constexpr Duration kTimeToTidyUp = 2s;

/// Gloo's sockets do not close on exec, and a peer learns of a death only when they close.
/// `posix_spawn_file_actions_addclosefrom_np` would do this, but the wheels' glibc 2.28 lacks it.
void close_other_descriptors(posix_spawn_file_actions_t& actions) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int fd = std::stoi(entry.path().filename());
    if (fd > STDERR_FILENO) ::posix_spawn_file_actions_addclose(&actions, fd);
  }
}

pid_t spawn(const Command& command, const std::array<int, 3>& streams) {
  std::vector<std::string> arguments = command.arguments;
  std::vector<std::string> variables;
  for (const auto& [name, value] : command.environment) {
    variables.push_back(concat(name, '=', value));
  }
  const std::vector<char*> argv = null_terminated(arguments);
  const std::vector<char*> envp = null_terminated(variables);

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (int fd = 0; fd < 3; ++fd) ::posix_spawn_file_actions_adddup2(&actions, streams[fd], fd);
  close_other_descriptors(actions);
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  sigset_t signals;
  ::sigemptyset(&signals);
  ::posix_spawnattr_setsigmask(&attributes, &signals);
  ::sigfillset(&signals);
  ::posix_spawnattr_setsigdefault(&attributes, &signals);
  ::posix_spawnattr_setflags(
      &attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  pid_t pid = 0;
  const int error = ::posix_spawn(&pid, argv[0], &actions, &attributes, argv.data(), envp.data());
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw Fault(error == EAGAIN || error == ENOMEM,
                concat("cannot run ", arguments[0], ": ", errno_text(error)));
  }
  return pid;
}

/// A socket that is closed with a byte unread resets its peer, while a shutdown is a plain end of
/// file. That is how `hadoop fs -put -` tells a dead writer from a finished one.
Pipe make_input() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail_errno("cannot create a socket");
  }
  Pipe input{Fd(ends[0]), Fd(ends[1])};
  if (!write_all(input.read.get(), "!")) fail_errno("cannot write to a socket");
  return input;
}

class Child {
 public:
  explicit Child(const Command& command) : command_(command) {
    Pipe input = make_input();
    Pipe output = make_pipe();
    Pipe errors = make_pipe();
    pid_ = spawn(command, {input.read.get(), output.write.get(), errors.write.get()});
    input_ = std::move(input.write);
    output_ = std::move(output.read);
    errors_ = std::move(errors.read);
    set_nonblocking(output_.get());
    set_nonblocking(errors_.get());
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  ~Child() {
    if (pid_ == 0) return;
    if (is_feeding_ && sent_ > 0) {
      input_.reset();  // On the error, Hadoop deletes its unfinished file.
      for (const TimePoint end = Clock::now() + kTimeToTidyUp;
           !has_ended() && Clock::now() < end;) {
        std::this_thread::sleep_for(kWaitSlice);
      }
    }
    reap();
  }

  Ending run(Duration patience) {
    // The pipes' ends do not tell: a process that was forked meanwhile holds them too.
    for (TimePoint last_activity = Clock::now(); !has_ended();) {
      check_cancelled();
      const bool fed = feed();
      const bool printed = pass_output();
      collect_errors();
      if (is_satisfied_) return {};
      if (fed || printed) {
        last_activity = Clock::now();
        continue;
      }
      if (Clock::now() - last_activity > patience) {
        throw Fault(true, concat(command_.arguments[0], " made no progress", error_excerpt()),
                    patience);
      }
      std::array<pollfd, 3> awaited{{{is_feeding_ ? input_.get() : -1, POLLOUT, 0},
                                     {output_.get(), POLLIN, 0},
                                     {errors_.get(), POLLIN, 0}}};
      ::poll(awaited.data(), awaited.size(), kWaitSlice / 1ms);
    }
    const std::optional<int> status = reap();
    while (!is_satisfied_ && pass_output()) check_cancelled();
    while (collect_errors()) check_cancelled();
    if (is_satisfied_) return {};
    const std::string& program = command_.arguments[0];
    if (!status)
      throw Fault(false, concat("the exit code of ", program, " was lost; is SIGCHLD ignored?"));
    if (*status == 0 && sent_ < input_size()) throw Fault(true, program + " left its input unread");
    return {*status, std::move(error_text_)};
  }

 private:
  [[nodiscard]] std::uint64_t input_size() const {
    return command_.input != nullptr ? command_.input->size() : 0;
  }

  [[nodiscard]] std::string error_excerpt() const { return last_error_line(error_text_); }

  /// It stays a zombie, so that the number of its group cannot be another's yet.
  [[nodiscard]] bool has_ended() const {
    siginfo_t info{};
    return ::waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
  }

  std::optional<int> reap() {
    const pid_t pid = std::exchange(pid_, 0);
    ::kill(-pid, SIGKILL);
    int status = 0;
    if (TEMP_FAILURE_RETRY(::waitpid(pid, &status, 0)) < 0) return std::nullopt;
    return status;
  }

  bool feed() {
    if (!is_feeding_) return false;
    if (sent_ == input_size()) {
      ::shutdown(input_.get(), SHUT_WR);
      is_feeding_ = false;
      return true;
    }
    if (unsent_.empty()) unsent_ = command_.input->read(sent_);
    const ssize_t taken =
        ::send(input_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (taken < 0) {
      is_feeding_ = errno != EPIPE && errno != ECONNRESET;
      return false;
    }
    unsent_.remove_prefix(taken);
    sent_ += taken;
    return true;
  }

  std::string_view read_some(Fd& stream) {
    const ssize_t got = stream ? ::read(stream.get(), buffer_.data(), buffer_.size()) : 0;
    if (got == 0) stream.reset();
    return {buffer_.data(), got > 0 ? static_cast<std::size_t>(got) : 0};
  }

  bool pass_output() {
    const std::string_view bytes = read_some(output_);
    if (!bytes.empty() && command_.output) is_satisfied_ = !command_.output(bytes);
    return !bytes.empty();
  }

  bool collect_errors() {
    const std::string_view bytes = read_some(errors_);
    error_text_ += bytes;
    if (error_text_.size() > kKeptErrors) error_text_.erase(0, error_text_.size() - kKeptErrors);
    return !bytes.empty();
  }

  const Command& command_;
  std::string buffer_ = std::string(std::size_t{64} << 10, '\0');
  pid_t pid_ = 0;
  Fd input_;
  Fd output_;
  Fd errors_;
  std::uint64_t sent_ = 0;
  std::string_view unsent_;
  bool is_feeding_ = true;
  bool is_satisfied_ = false;
  std::string error_text_;
};

}  // namespace

std::string last_error_line(std::string_view errors) {
  constexpr std::size_t kLongestQuote = 1000;
  errors = trim(errors);
  return errors.empty() ? "" : concat(": ", errors.substr(errors.rfind('\n') + 1, kLongestQuote));
}

Ending run_command(const Command& command, Duration patience) {
  return Child(command).run(patience);
}

}  // namespace convoy::fs
