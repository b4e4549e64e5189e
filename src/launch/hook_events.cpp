#include "launch/hook_events.h"

#include <algorithm>

#include "base/system.h"
#include "report/text.h"

namespace convoy::launch {
namespace {

using Sending = store::Outcome::Kind;

/// A NaN soon reaches all nodes. Those that meet one within this time make one event together.
constexpr Duration kSameNonFinite = 60s;

}  // namespace

HookEvents::HookEvents(const Context& context) : context_(context) {
  if (!context.hook.is_on()) return;
  context.recorder.listen({.on_note = [this](const telemetry::Note& note) { on_note(note); },
                           .on_non_finite = std::bind_front(&HookEvents::on_non_finite, this)});
}

HookEvents::~HookEvents() { context_.recorder.listen({}); }

void HookEvents::on_event(const membership::Event& event) {
  // Others may come to lead a job that has ended, and they must not report its end again.
  if (state_ && state_->phase == membership::Phase::kFinished && !state_->roster.empty() &&
      membership::rank_in(state_->roster, context_.node_id) >= 0)
    return;
  if (const auto* seen = std::get_if<membership::event::StateSeen>(&event);
      seen != nullptr && seen->state) {
    tell_losses(*seen->state);
    state_ = seen->state;
  }
  if (const auto* trouble = std::get_if<membership::event::StoreTrouble>(&event);
      trouble != nullptr && trouble->gone)
    tell_lost_store_host();
  if (const auto* seen = std::get_if<membership::event::LeaderSeen>(&event);
      seen != nullptr && !seen->id.empty()) {
    // Another launcher may take the store's address before this one has found it closed.
    if (context_.spec.store.kind == StoreSpec::Kind::kEmbedded && !leader_.empty() &&
        leader_ != seen->id)
      tell_lost_store_host();
    leader_ = seen->id;
  }
}

void HookEvents::tell_losses(const membership::JobState& state) {
  if (!state_ || state_->run != state.run) return;
  for (const membership::Member& node : state_->roster) {
    const std::string loss = label(node) + " was lost";
    if (state.reason.find(loss) != std::string::npos && lost_nodes_.insert(node.id).second &&
        leads())
      context_.hook.run("failure", loss);
  }
}

/// The embedded store's host is also the leader, so the first of the other nodes tells its loss.
void HookEvents::tell_lost_store_host() {
  if (!state_ || state_->phase == membership::Phase::kFinished ||
      !lost_nodes_.insert(leader_).second)
    return;
  const auto first = std::ranges::find_if(
      state_->roster, [this](const auto& node) { return !lost_nodes_.contains(node.id); });
  if (first != state_->roster.end() && first->id == context_.node_id)
    context_.hook.run("failure", "the node that hosts the store was lost");
}

void HookEvents::on_note(const telemetry::Note& note) {
  if (note.type == telemetry::note::kNotice) {
    last_notice_ = note.text("text").substr(0, note.text("text").find('\n'));
  } else if (note.type == telemetry::note::kFailure && !note.number("bystander")) {
    context_.hook.run("failure", note.text("cause"), note.fields);
  } else if (note.type == telemetry::note::kRecovery && (leads() || !note.number("generation"))) {
    context_.hook.run(
        "recovery",
        concat(note.number("generation") ? "all ranks are"
                                         : concat("rank ", note.integer("rank", 0), " is"),
               " back after ", report::duration_text(note.number("seconds").value_or(0))),
        note.fields);
  } else if (note.type == telemetry::note::kEnd && (leads() || note.text("of") != "job")) {
    context_.hook.run("end", end_text(note), note.fields);
  }
}

std::string HookEvents::end_text(const telemetry::Note& end) const {
  const std::int64_t code = end.integer("code", 1);
  if (const std::string signal = end.text("signal"); !signal.empty())
    return concat("the launcher on ", host_name(), " was stopped by ", signal);
  if (end.text("of") != "job" || (code != 0 && state_->exit_code == 0))
    return concat("the launcher on ", host_name(), " has exited with code ", code,
                  last_notice_.empty() ? "" : ". Its last notice: ", last_notice_);
  return concat(code == 0 ? "ended" : concat("failed with code ", code), ": ", state_->reason);
}

void HookEvents::on_non_finite(const std::string& name, std::int64_t step) {
  if (std::exchange(has_met_non_finite_, true)) return;
  const auto tell = [this, name, step] {
    context_.hook.run("nan", concat(name, " was NaN or infinite by step ", step),
                      {{"name", name}, {"step", static_cast<double>(step)}});
  };
  // With one node, or once the job has ended, there is no store to wait for.
  if (!state_ || state_->roster.size() < 2) return tell();
  if (state_->phase == membership::Phase::kFinished) return leads() ? tell() : void();
  context_.send({}, {.timeout = kSameNonFinite,
                     .name = "nan",
                     .is_enough = [](const Inquiry::Answers&) { return false; },
                     .on_sent =
                         [tell](Sending sending) {
                           if (sending != Sending::kConflict) tell();
                         }});
}

}  // namespace convoy::launch
