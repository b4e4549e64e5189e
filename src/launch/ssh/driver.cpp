#include "launch/ssh/driver.h"

#include <algorithm>
#include <csignal>
#include <deque>

#include "base/overloaded.h"
#include "base/system.h"
#include "launch/output/logs.h"
#include "launch/process/stop_requests.h"
#include "launch/ssh/access_files.h"
#include "launch/ssh/connection.h"

namespace convoy::launch::ssh {
namespace {

constexpr Duration kReviewInterval = 100ms;
constexpr Duration kReconnectPause = 2s;
/// A jump host's sshd begins to refuse at 10 unfinished logins, by default.
constexpr int kMostLoginsAtOnce = 8;
/// Beyond the workers' own time to stop, a launcher needs time to store their snapshots.
constexpr Duration kTimeToStore = 5min;
constexpr Duration kTimeToKill = 3s;
/// A launcher that a signal ends this soon after its start, this often in a row, is not started
/// again.
constexpr Duration kShortLife = 30s;
constexpr int kMostShortLives = 5;
constexpr std::size_t kMostRememberedNotices = 256;

struct Host {
  std::size_t index = 0;
  std::string name;
  std::optional<Connection> connection;
  std::optional<Ended> ended;  ///< The last message of the present connection.
  bool is_running = false;     ///< The present connection has been sent its Start.
  bool has_run = false;        ///< An earlier connection had been.
  bool is_late = false;        ///< It could not be reached when the job began.
  bool is_done = false;        ///< It will not be connected again.
  TimePoint connect_at;
  TimePoint started_at;
  int short_lives = 0;
  std::string connection_error;  ///< Until the next login.
  std::string launcher_error;    ///< Until a launcher runs.
  OutputStream out;
  OutputStream err;

  [[nodiscard]] bool is_logging_in() const { return connection && !connection->is_logged_in(); }
};

class Driver {
 public:
  explicit Driver(const SshJob& job)
      : job_(job),
        logs_(loop_, job.spec, "ssh"),
        signals_(loop_, signals_to_watch(job.spec), [this](int signal) { on_signal(signal); }),
        timer_(loop_) {
    for (const ListedHost& listed : job.hosts) {
      Host& host = hosts_.emplace_back();
      host.index = hosts_.size() - 1;
      host.name = listed.name;
    }
  }

  int run() {
    for (const std::string& note : job_.spec.notes) say_once(hosts_.size(), note);
    loop_.post([this] { review(); });
    loop_.run();
    for (Host& host : hosts_) disconnect(host);
    return exit_code_.value_or(0);
  }

 private:
  void say(const std::string& text) { logs_.say(LogLevel::kWarning, text); }

  /// Shows a text that every host sends only for the first of them. A host that sends it again has
  /// news, such as a second restart for the same cause.
  void say_once(std::size_t sender, const std::string& text) {
    if (senders_.size() == kMostRememberedNotices) senders_.clear();
    std::set<std::size_t>& senders = senders_[text];
    if (senders.contains(sender)) senders.clear();
    if (senders.empty()) say(text);
    senders.insert(sender);
  }

  /// Only here do connections begin and end, and so never inside their own callbacks.
  void review() {
    const TimePoint now = Clock::now();
    for (Host& host : hosts_) {
      const auto cause = host.connection ? host.connection->check(now) : std::nullopt;
      if (host.ended) {
        on_launcher_end(host, *std::exchange(host.ended, std::nullopt));
      } else if (cause) {
        on_connection_loss(host, *cause);
      }
    }
    if (!exit_code_) connect_and_start(now);
    if (now >= dismiss_at_) stop_all(SIGTERM);
    if (std::ranges::any_of(hosts_, &Host::is_running)) {
      if (now >= leave_at_) return leave_running_hosts();
    } else if (is_finished(now)) {
      return loop_.stop();
    }
    timer_.after(kReviewInterval, [this] { review(); });
  }

  /// Called while no launcher runs.
  bool is_finished(TimePoint now) {
    if (exit_code_) return true;
    if (failure_code_ != 0 || std::ranges::all_of(hosts_, &Host::is_done)) {
      exit_code_ = failure_code_;
    } else if (now - last_running_ > std::max(job_.spec.policy.join_timeout, kReconnectPause)) {
      say(concat("gave up after ", seconds_text(job_.spec.policy.join_timeout),
                 " of waiting for the hosts"));
      exit_code_ = 1;
    }
    return exit_code_.has_value();
  }

  void connect_and_start(TimePoint now) {
    auto logins = std::ranges::count_if(hosts_, &Host::is_logging_in);
    for (Host& host : hosts_) {
      if (!host.connection && !host.is_done && now >= host.connect_at &&
          logins < kMostLoginsAtOnce) {
        ++logins;
        host.connection.emplace(
            loop_, Connection::Options{
                       job_.ssh_command, job_.ssh_arguments(host.index), job_.common.silence_limit,
                       [this, &host](Message message) { on_message(host, message); }});
      }
      if (host.connection && host.connection->is_logged_in() && !host.is_running &&
          (master_ || !job_.needs_a_master)) {
        publish_access();
        host.connection->send(job_.start_for(host.index, master_));
        host.is_running = true;
        host.started_at = now;
        if (host.has_run && host.launcher_error.empty()) say(host.name + " is back");
      }
    }
  }

  void publish_access() {
    const bool listens = master_ || !job_.spec.store.endpoints.empty();
    if (std::exchange(has_published_, true) || !listens || !logs_.is_usable()) return;
    try {
      access_.emplace(job_, master_);
      logs_.say(LogLevel::kInfo,
                "`convoy status`, `scale`, `drain` and `stop` reach this job with "
                "--config " +
                    shell_quote(access_->config_path()));
    } catch (const Error& error) {
      say(error.what());
    }
  }

  void on_message(Host& host, Message& message) {
    std::visit(Overloaded{[&](const Hello& hello) { on_hello(host, hello); },
                          [&](const Output& output) {
                            logs_.console().write(
                                output.stream == Stream::kOut ? host.out : host.err, output.stream,
                                output.bytes);
                          },
                          [&](const Notice& notice) {
                            host.launcher_error.clear();
                            notice.is_job_wide ? say_once(host.index, notice.text)
                                               : say(concat(host.name, ": ", notice.text));
                          },
                          [&](Ended& ended) { host.ended = std::move(ended); }, [](const auto&) {}},
               message);
  }

  void on_hello(Host& host, const Hello& hello) {
    // The store keeps its first address, since the other launchers wait there for it to return.
    if (host.index == 0 && job_.needs_a_master && !master_)
      master_ = {hello.store.host, job_.spec.master_port.value_or(hello.store.port)};
    host.connection_error.clear();
  }

  void disconnect(Host& host) {
    host.connection.reset();
    host.has_run |= std::exchange(host.is_running, false);
    host.connect_at = Clock::now() + kReconnectPause;
    logs_.console().finish(host.out, Stream::kOut);
    logs_.console().finish(host.err, Stream::kErr);
  }

  /// Does not repeat itself while the attempts to bring a host back fail in the same way.
  void tell_problem(std::string& last, const std::string& text) {
    if (text != std::exchange(last, text)) say(text);
  }

  void on_connection_loss(Host& host, const std::string& cause) {
    const bool was_logged_in = host.connection->is_logged_in();
    if (host.is_running) last_running_ = Clock::now();
    disconnect(host);
    host.is_late |= !host.has_run;
    tell_problem(host.connection_error,
                 concat(was_logged_in ? "lost the connection to " : "cannot start on ", host.name,
                        ": ", cause));
    if (host.has_run && !job_.waits_for_lost_hosts) return give_up_on(host, 1);
    // A job that cannot begin without this host would only wait, and the cause is often a typo.
    const auto is_reachable = [](const Host& other) {
      return other.has_run || other.connection_error.empty();
    };
    if (!host.has_run && ((host.index == 0 && job_.needs_a_master) ||
                          std::ranges::count_if(hosts_, is_reachable) < job_.spec.terms.nodes.min))
      abort_job(1);
  }

  void on_launcher_end(Host& host, const Ended& ended) {
    const bool is_at_start = !host.has_run && !host.is_late;
    const std::string problem = concat(host.name, ": ", ended.error);
    // Attempts that keep failing in the same way must not put off the end of the wait.
    if (problem != host.launcher_error) last_running_ = Clock::now();
    disconnect(host);
    if (!ended.error.empty()) {
      // A host that has just booted may lack the job's directory for a while.
      tell_problem(host.launcher_error, problem);
      if (is_at_start) abort_job(ended.exit_code);
    } else if (ended.is_job_over) {
      // A launcher that could not store the last checkpoint fails although the job has succeeded.
      if (exit_code_.value_or(0) == 0) exit_code_ = ended.exit_code;
      // A launcher that had only just started has missed the end, and would wait for the store.
      dismiss_at_ = std::min(dismiss_at_, Clock::now() + job_.spec.policy.lease);
    } else if (job_.waits_for_lost_hosts && ended.exit_code > 128) {
      if (exit_code_) return;
      host.short_lives = Clock::now() - host.started_at < kShortLife ? host.short_lives + 1 : 0;
      const std::string end =
          concat("the launcher on ", host.name, " ended with code ", ended.exit_code);
      if (host.short_lives < kMostShortLives) return say(end + "; starting it again");
      say(concat(end, ", ", kMostShortLives, " times in a row within ", seconds_text(kShortLife),
                 " of its start; giving up on that host"));
      give_up_on(host, ended.exit_code);
    } else {
      give_up_on(host, ended.exit_code);
    }
  }

  /// The host was drained, or its launcher has given up. The others may go on without it.
  void give_up_on(Host& host, int exit_code) {
    host.is_done = true;
    if (failure_code_ == 0) failure_code_ = exit_code;
  }

  void abort_job(int exit_code) {
    if (exit_code_) return;
    exit_code_ = exit_code;
    stop_all(SIGTERM);
  }

  void send_to_all(int signal) {
    for (Host& host : hosts_) {
      if (host.is_running) host.connection->send(Signal{signal});
    }
  }

  void stop_all(int signal) {
    dismiss_at_ = TimePoint::max();
    // A launcher would take a second signal as the order to kill its workers.
    if (std::exchange(is_stopping_, true)) return;
    send_to_all(signal);
    leave_at_ = Clock::now() + job_.spec.grace + kTimeToStore;
  }

  void leave_running_hosts() {
    std::vector<std::string> names;
    for (const Host& host : hosts_) {
      if (host.is_running) names.push_back(host.name);
    }
    say(concat("no longer waiting for ", join(names, ", "),
               ". A host stops its workers when it finds the connection gone"));
    loop_.stop();
  }

  void on_signal(int signal) {
    if (std::ranges::count(job_.spec.stop_signals, signal) == 0) return send_to_all(signal);
    const StopRequests::Kind kind = stop_requests_.note(signal, Clock::now());
    if (kind == StopRequests::Kind::kFirst) {
      if (!exit_code_) exit_code_ = 128 + signal;
      stop_all(signal);
    } else if (kind == StopRequests::Kind::kSecond) {
      send_to_all(signal);
      leave_at_ = std::min(leave_at_, Clock::now() + kTimeToKill);
    }
  }

  const SshJob& job_;
  net::Loop loop_;
  std::deque<Host> hosts_;  ///< Before `logs_`, whose console points into it.
  Logs logs_;
  net::SignalWatch signals_;
  net::Timer timer_;
  StopRequests stop_requests_;
  std::optional<net::Endpoint> master_;
  std::optional<AccessFiles> access_;
  bool has_published_ = false;
  std::map<std::string, std::set<std::size_t>> senders_;
  std::optional<int> exit_code_;  ///< Once it is known, no launcher is started any more.
  int failure_code_ = 0;          ///< Of the first launcher that gave up.
  bool is_stopping_ = false;
  TimePoint last_running_ = Clock::now();  ///< When a launcher last ended or was lost.
  TimePoint dismiss_at_ = TimePoint::max();
  TimePoint leave_at_ = TimePoint::max();
};

}  // namespace

int drive_job(const SshJob& job) {
  allow_all_descriptors();
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  return Driver(job).run();
}

}  // namespace convoy::launch::ssh
