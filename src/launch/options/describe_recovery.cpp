#include <algorithm>
#include <csignal>

#include "base/system.h"
#include "checkpoint/directory.h"
#include "launch/options/describe.h"

namespace convoy::launch {
namespace {

constexpr int kElasticRestarts = 3;
constexpr int kPaddleRestartCode = 101;

std::vector<int> read_signals(const Setting& setting) {
  std::vector<int> signals;
  for (const auto& word : split(upper_case(setting.text), ',')) {
    const std::optional<int> signal = catchable_signal(word);
    if (!signal)
      setting.with(word).reject("a list of signals that can be caught, like SIGTERM,SIGUSR1");
    signals.push_back(*signal);
  }
  return signals;
}

/// The keys of --rdzv-conf that concern time. They are weaker than the flags that say the same.
void read_rendezvous_times(const Settings& settings, JobSpec& spec) {
  const auto conf = read_rendezvous_conf(settings);
  const auto value = [&](const char* key) { return conf.contains(key) ? &conf.at(key) : nullptr; };
  for (const char* key : {"timeout", "join_timeout"}) {
    if (const Setting* limit = value(key)) spec.policy.join_timeout = limit->seconds();
  }
  if (const Setting* wait = value("last_call_timeout")) spec.policy.settle_time = wait->seconds();
  const Setting* interval = value("keep_alive_interval");
  const Setting* attempts = value("keep_alive_max_attempt");
  if (interval != nullptr || attempts != nullptr) {
    spec.policy.lease =
        std::max<Duration>(1s, (interval != nullptr ? interval->seconds() : 5s) *
                                   (attempts != nullptr ? attempts->integer(1, 9) : 3));
  }
}

void describe_checkpoints(const Settings& settings, JobSpec& spec) {
  if (const Setting* directory = settings.find("checkpoint-dir")) {
    // A local path becomes absolute, since a worker may change its directory.
    spec.extra["CONVOY_CHECKPOINT_DIR"] = directory->parsed(
        [&](const std::string& url) { return checkpoint::Directory(url, spec.environment).url(); });
  }
  if (const Setting* interval = settings.find("save-interval")) {
    spec.extra["CONVOY_SAVE_INTERVAL"] =
        std::to_string(std::chrono::duration<double>(interval->seconds()).count());
  }
  if (const Setting* budget = settings.find("snapshot-budget")) {
    const double share = parse_real(budget->text).value_or(-1);
    if (share < 0 || share > 1) budget->reject("a share of the time from 0 to 1, such as 0.02");
    spec.extra["CONVOY_SNAPSHOT_BUDGET"] = budget->text;
  }
  if (const Setting* limit = settings.find("replay-limit-mb"))
    spec.replay_limit_mb = limit->integer(0, INT32_MAX);
  if (const Setting* origin = settings.find("resume-from")) {
    const std::optional<std::int64_t> step = parse_integer(origin->text);
    if (step && *step < 0) origin->reject("a step, or a directory of checkpoints");
    spec.extra["CONVOY_RESUME_FROM"] =
        step ? concat(*step) : origin->parsed([&](const std::string& url) {
          return checkpoint::Directory(url, spec.environment).url();
        });
  }
}

void describe_live(const Settings& settings, JobSpec& spec) {
  if (const Setting* limit = settings.find("hang-timeout")) {
    spec.hang_timeout = limit->seconds();
    // So that an unchanged script prints its stacks too.
    if (!lookup(spec.environment, "PYTHONFAULTHANDLER")) spec.extra["PYTHONFAULTHANDLER"] = "1";
  }
  const Setting* interval = settings.find("chaos-interval");
  if (interval != nullptr && !settings.is_on("chaos"))
    fail_invalid(interval->origin, " needs --chaos");
  if (settings.is_on("chaos")) spec.chaos = interval != nullptr ? interval->seconds() : 5s;
  spec.preload = split(settings.text("preload"), ',');
  const membership::Policy& policy = spec.policy;
  spec.has_warm_restarts =
      !settings.is_on("cold-restarts") &&
      (policy.restarts_are_default || policy.max_restarts > 0 || policy.survives_node_loss);
}

void describe_reports(const Settings& settings, JobSpec& spec) {
  if (const Setting* wait = settings.find("report-hang-after")) spec.hang_report = wait->seconds();
  spec.event_command = settings.text("on-event");
  if (const Setting* limit = settings.find("on-event-timeout")) {
    spec.event_timeout = limit->seconds();
    if (spec.event_timeout <= 0s || spec.event_timeout > 1h)
      limit->reject("above 0, and up to an hour");
  }
  spec.has_torch_hooks = !settings.is_on("disable-torch-hooks");
}

}  // namespace

void describe_recovery_policy(const Settings& settings, JobSpec& spec) {
  membership::Policy& policy = spec.policy;
  // describe_nodes has said whether the job is elastic by its nature.
  bool restarts = policy.survives_node_loss;
  const Setting* level = settings.find("elastic-level");
  if (level != nullptr) {
    restarts = level->integer(-1, 2) >= 1;
    policy.survives_node_loss = level->integer(-1, 2) >= 0;
  }
  policy.max_restarts = restarts ? kElasticRestarts : 0;
  if (const Setting* limit = settings.find("max-restarts")) {
    policy.max_restarts = limit->integer(0, INT32_MAX);
    if (level == nullptr && policy.max_restarts > 0) policy.survives_node_loss = true;
  }

  policy.restarts_are_default = settings.strongest({"elastic-level", "max-restarts"}) == nullptr;

  // With a fixed count, Paddle leaves the restart of a failed node to the scheduler above it.
  const bool fixed = spec.terms.nodes.min == spec.terms.nodes.max;
  if (spec.store.is_paddle_elastic && fixed && policy.restarts_are_default &&
      lookup_integer(spec.environment, "PADDLE_ELASTIC_FAULT_TOLERANC_LEVEL").value_or(1) == 1) {
    policy.resign_with = kPaddleRestartCode;
  }

  read_rendezvous_times(settings, spec);
  if (const Setting* limit = settings.find("join-timeout")) policy.join_timeout = limit->seconds();
  if (const Setting* wait = settings.find("elastic-timeout")) policy.settle_time = wait->seconds();
  if (const Setting* lease = settings.find("lease-time")) {
    policy.lease = lease->seconds();
    if (policy.lease < 1s || policy.lease > 24h) lease->reject("from 1 second to a day");
  }
  if (const Setting* grace = settings.find("shutdown-timeout")) spec.grace = grace->seconds();
  spec.health_check = settings.text("health-check");
  if (const Setting* limit = settings.find("health-check-timeout"))
    spec.health_timeout = limit->seconds();
  spec.pre_hook = settings.text("elastic-pre-hook");

  const Setting* signals = settings.find("signals-to-handle");
  spec.stop_signals = signals != nullptr ? read_signals(*signals)
                                         : std::vector{SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGABRT};
  if (const Setting* signals = settings.find("preempt-signal")) {
    spec.preempt_signals = read_signals(*signals);
    for (const int signal : spec.preempt_signals) {
      if (std::ranges::count(spec.stop_signals, signal) == 0) spec.stop_signals.push_back(signal);
    }
    spec.extra["CONVOY_PREEMPT_SIGNAL"] = signals->text;
  }
}

void describe_recovery(const Settings& settings, JobSpec& spec) {
  describe_recovery_policy(settings, spec);
  describe_checkpoints(settings, spec);
  describe_live(settings, spec);
  describe_reports(settings, spec);
  for (const char* name :
       {"checkpoint-dir", "save-interval", "snapshot-budget", "resume-from", "preload"}) {
    if (const Setting* setting = settings.find(name)) spec.loop_flags[name] = setting->origin;
  }
  if (spec.chaos) spec.loop_flags["chaos"] = settings.find("chaos")->origin;
}

}  // namespace convoy::launch
