// The thin layer that acts: it feeds a membership::Node with events, and carries out its effects.

#include "launch/launcher.h"

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "base/overloaded.h"
#include "base/system.h"
#include "launch/cluster/rendezvous.h"
#include "launch/cluster/store_client.h"
#include "launch/dry_run.h"
#include "launch/operations.h"
#include "launch/process/stop_requests.h"
#include "launch/record/recorder.h"
#include "launch/supervise/health_check.h"
#include "membership/node.h"
#include "net/ports.h"
#include "report/dashboard.h"

namespace convoy::launch {
namespace {

namespace effect = membership::effect;
namespace event = membership::event;

/// Six lower-case letters, like Paddle's pod names.
std::string new_node_id() {
  const std::string digits = random_hex(24);
  std::string id;
  for (std::size_t at = 0; at < digits.size(); at += 4) {
    id += static_cast<char>('a' + std::stoi(digits.substr(at, 4), nullptr, 16) % 26);
  }
  return id;
}

std::unique_ptr<report::Dashboard> open_dashboard(const JobSpec& spec, Logs& logs,
                                                  const Recorder& recorder) {
  if (!spec.dashboard) return nullptr;
  auto dashboard = std::make_unique<report::Dashboard>(
      report::DashboardOptions{.address = spec.dashboard->address,
                               .may_move = !spec.dashboard->port_was_given,
                               .token = spec.store.token,
                               .log_directory = spec.logs.directory},
      recorder.event_log());
  logs.say(LogLevel::kWarning, "the dashboard is at " + dashboard->url());
  return dashboard;
}

class Launcher {
 public:
  Launcher(const JobSpec& spec, Reaper& reaper)
      : spec_(spec),
        reaper_(reaper),
        id_(new_node_id()),
        logs_(loop_, spec, id_),
        hook_(loop_, logs_, spec, id_),
        recorder_(loop_, logs_, spec, id_),
        dashboard_(open_dashboard(spec, logs_, recorder_)),
        rendezvous_(loop_, spec, logs_),
        snapshots_(loop_, logs_, spec, rendezvous_.address(),
                   std::bind_front(&Recorder::note_save, &recorder_)),
        supervisor_(loop_, reaper, logs_, recorder_, snapshots_, spec),
        health_check_(loop_, supervisor_, spec),
        operations_({loop_, spec, id_, logs_, recorder_, rendezvous_, supervisor_, hook_}),
        node_(first_record(), spec.policy, rendezvous_.may_lead(), Clock::now()),
        link_(rendezvous_.store(), JobKeys(spec.store, spec.terms.job_id), id_, spec.policy.lease,
              listener(), [this](const auto& update) { operations_.on_store_update(update); }),
        signals_(loop_, signals_to_watch(spec), [this](int signal) { on_signal(signal); }),
        alarm_(loop_) {}

  NodeResult run() {
    for (const auto& note : spec_.notes) logs_.say(LogLevel::kWarning, note, true);
    if (spec_.logs.driver)
      driver_watch_.emplace(loop_, spec_.logs.driver->socket, [this] { on_driver_loss(); });
    poll();
    try {
      loop_.run();
    } catch (const std::exception& error) {
      hook_.run("end", concat("the launcher on ", host_name(), " has failed: ", error.what()),
                {{"code", 1.0}, {"of", "node"}});
      throw;
    }
    if (exit_code_ == 0 && snapshots_.has_failed()) {
      say({"the job failed: its last checkpoint could not be stored"});
      exit_code_ = 1;
    }
    // A script that has failed may only have failed to reach its loop.
    const int signal = stop_requests_.first_signal();
    if (exit_code_ == 0 || signal != 0) supervisor_.warn_of_unused_flags();
    recorder_.finish(exit_code_, exit_code_ == 128 + signal ? signal : 0);
    return {exit_code_, is_job_over_};
  }

 private:
  [[nodiscard]] membership::NodeRecord first_record() const {
    return {.member = {id_,
                       host_name(),
                       rendezvous_.address(),
                       spec_.workers,
                       spec_.servers,
                       {},
                       snapshots_.port()},
            .terms = spec_.terms,
            .wanted_rank = spec_.wanted_rank,
            .hosts_store = rendezvous_.hosts_for_others()};
  }

  std::function<void(membership::Event)> listener() {
    return [this](membership::Event event) { handle(std::move(event)); };
  }

  void say(const effect::Say& news) {
    logs_.say(news.is_routine ? LogLevel::kInfo : LogLevel::kWarning, news.text, news.is_job_wide);
    if (!news.is_routine) recorder_.note_notice(news.text);
  }

  void record(const membership::Event& event) {
    if (const auto* seen = std::get_if<event::StateSeen>(&event); seen != nullptr && seen->state)
      recorder_.note_state(*seen->state);
    if (std::holds_alternative<event::Signalled>(event)) recorder_.note_stop();
    std::optional<membership::Failure> failure;
    if (const auto* failed = std::get_if<event::WorkersFailed>(&event)) failure = failed->failure;
    if (const auto* stopped = std::get_if<event::WorkersStopped>(&event))
      failure = stopped->failure;
    // LiveWorkers has recorded its failures already, and sends only those that have a consequence.
    if (failure && failure->consequence.empty()) recorder_.note_failure(*failure);
  }

  /// Events that arrive together lead to one decision.
  void handle(membership::Event event) {
    record(event);
    operations_.on_event(event);
    if (const auto* answered = std::get_if<event::Answered>(&event);
        answered != nullptr && answered->request == membership::Request::kGrant &&
        answered->answer == membership::Answer::kDone) {
      reaper_.watch_lease(answered->value);
    }
    has_succeeded_ |= std::holds_alternative<event::WorkersSucceeded>(event);
    const bool is_store_troubled = std::holds_alternative<event::StoreTrouble>(event);
    node_.handle(std::move(event), Clock::now());
    if (is_store_troubled && node_.needs_a_store() && rendezvous_.take_over())
      node_.handle(event::HostsStore{}, Clock::now());
    if (!std::exchange(poll_is_due_, true)) loop_.post([this] { poll(); });
  }

  void poll() {
    poll_is_due_ = false;
    for (const membership::Effect& effect : node_.poll(Clock::now())) {
      std::visit(Overloaded{[&](const effect::Prepare& order) { prepare(order.is_live); },
                            [&](const effect::StartWorkers& start) { start_workers(start); },
                            [&](const effect::StopWorkers& stop) {
                              stop.keep
                                  ? supervisor_.end_generation()
                                  : supervisor_.stop(stop.signal, spec_.grace, stop.is_broken);
                            },
                            [&](const effect::CancelJoiners&) {
                              if (LiveWorkers* live_workers = supervisor_.live_workers())
                                live_workers->note_ending();
                            },
                            [&](const effect::Say& news) { say(news); },
                            [&](const effect::Exit& exit) {
                              reaper_.watch_lease(0);
                              exit_code_ = exit.code;
                              is_job_over_ = exit.is_job_over;
                              has_exited_ = true;
                              if (exit.code != 0 || !has_succeeded_) snapshots_.store_newest();
                              snapshots_.when_idle([this] { loop_.stop(); });
                            },
                            [&](const auto& request) { link_.perform(request); }},
                 effect);
    }
    if (!has_exited_) alarm_.at(node_.wake_time(), [this] { poll(); });
  }

  void prepare(bool is_live) {
    const auto conclude = [this, is_live](const std::string& health_problem) {
      LiveWorkers* live_workers = supervisor_.live_workers();
      const int workers = live_workers != nullptr ? live_workers->offer_workers()
                          : is_live               ? 0
                                                  : spec_.workers;
      // The old ports are held until the new are found, so that the two differ.
      ports_ = net::PortReservation(ports_needed(workers, spec_.servers), spec_.environment);
      handle(event::Prepared{ports_.ports(), health_problem, workers});
    };
    // A check would disturb workers that train, and hold up the recovery of all.
    spec_.health_check.empty() || supervisor_.live_workers() != nullptr
        ? conclude("")
        : health_check_.run(conclude);
  }

  void start_workers(const effect::StartWorkers& start) {
    const membership::JobState& state = *start.state;
    has_succeeded_ = false;
    recorder_.note_generation(state);
    snapshots_.begin_generation(state, start.rank);
    std::vector<std::string> peers;
    for (const auto& member : state.roster) {
      peers.push_back(concat(member.id, '@', member.address));
      if (&member == &state.roster[start.rank] || net::is_loopback(member.address)) continue;
      if (net::is_loopback(rendezvous_.address()) && member.name != host_name()) {
        logs_.say(LogLevel::kWarning,
                  concat("warning: ", label(member), " cannot reach this node at ",
                         rendezvous_.address(), ". Give --host"));
      }
    }
    const std::string where =
        host_name() + (state.roster.size() > 1
                           ? concat(" (node ", start.rank, ", ", rendezvous_.address(), ')')
                           : "");
    if (state.is_live) {
      logs_.say(LogLevel::kDebug,
                concat("generation ", state.generation, " has the nodes ", join(peers, " ")));
      return supervisor_.begin_generation(start.state, start.rank, where, listener());
    }
    std::vector<Stage> stages = plan_attempt(spec_, state, start.rank);
    std::string text =
        concat("generation ", state.generation, " has the nodes ", join(peers, " "), '\n');
    for (const Stage& stage : stages) {
      for (const WorkerPlan& plan : stage) text += describe_process(plan);
    }
    logs_.say(LogLevel::kDebug, text);
    supervisor_.start(std::move(stages), state, where, listener());
  }

  void on_signal(int signal) {
    if (std::ranges::count(spec_.stop_signals, signal) == 0) return reaper_.signal_workers(signal);
    // A host that shuts down closes the connection and also signals its processes.
    if (std::exchange(has_stopped_for_driver_, false)) return;
    const StopRequests::Kind kind = stop_requests_.note(signal, Clock::now());
    if (kind == StopRequests::Kind::kFirst) {
      logs_.say(LogLevel::kInfo,
                concat("stopping on ", signal_name(signal), "; the workers have ",
                       seconds_text(spec_.grace)),
                true);
      handle(event::Signalled{signal});
    } else if (kind == StopRequests::Kind::kSecond) {
      logs_.say(LogLevel::kInfo, "killing the workers on a second signal, " + signal_name(signal),
                true);
      loop_.post([this] { supervisor_.hurry(); });  // After the poll that begins the stop.
      snapshots_.give_up();
    }
  }

  void on_driver_loss() {
    driver_watch_.reset();
    if (stop_requests_.first_signal() != 0) return;
    logs_.say(LogLevel::kWarning, "the ssh connection is lost; stopping as on SIGTERM");
    stop_requests_.note(SIGTERM, Clock::now());
    has_stopped_for_driver_ = true;
    handle(event::Signalled{SIGTERM});
  }

  const JobSpec& spec_;
  Reaper& reaper_;
  std::string id_;
  net::Loop loop_;
  Logs logs_;
  EventHook hook_;
  Recorder recorder_;
  std::unique_ptr<report::Dashboard> dashboard_;
  Rendezvous rendezvous_;
  SnapshotCache snapshots_;
  Supervisor supervisor_;
  HealthCheck health_check_;
  Operations operations_;
  membership::Node node_;
  StoreClient link_;
  net::SignalWatch signals_;
  net::Timer alarm_;
  net::PortReservation ports_;
  bool poll_is_due_ = false;
  bool has_succeeded_ = false;  ///< This node's workers have, in the last generation.
  StopRequests stop_requests_;
  std::optional<net::ReadWatch> driver_watch_;
  bool has_stopped_for_driver_ = false;
  bool is_job_over_ = false;
  bool has_exited_ = false;  ///< From the job. Snapshots may still be on their way to storage.
  int exit_code_ = 1;
};

}  // namespace

NodeResult run_job(const JobSpec& spec) {
  Reaper reaper([&spec](store::LeaseId lease) { revoke_left_lease(spec, lease); });
  // After the fork, so that workers inherit the user's limits and not these.
  allow_all_descriptors();
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  return Launcher(spec, reaper).run();
}

}  // namespace convoy::launch
