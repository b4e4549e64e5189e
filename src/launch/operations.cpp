#include "launch/operations.h"

#include <algorithm>

#include "base/system.h"

namespace convoy::launch {
namespace {

/// The watchdog holds its kill back for longer than this.
constexpr Duration kTimeForAllStacks = 12s;

}  // namespace

Operations::Operations(const Context& context)
    : context_(context),
      keys_(context.spec.store, context.spec.terms.job_id),
      local_server_(context.loop, context.spec, context.node_id,
                    [this] { return context_.rendezvous.open_for_commands(); }),
      responder_(context.rendezvous.store(), keys_, context.node_id,
                 std::bind_front(&Operations::answer, this)),
      inspector_(context.loop, context.supervisor.workers(), context.spec.environment),
      hook_events_({context.spec, context.node_id, context.recorder, context.hook,
                    std::bind_front(&Operations::send, this)}) {
  context.supervisor.watchdog().listen(
      {.on_hang = std::bind_front(&Operations::diagnose_hang, this),
       .on_progress = [this] { on_progress(); },
       .on_hung_worker = [this](const std::string& text) { context_.hook.run("hang", text); }});
}

void Operations::on_event(const membership::Event& event) {
  hook_events_.on_event(event);
  if (const auto* seen = std::get_if<membership::event::StateSeen>(&event);
      seen != nullptr && seen->state)
    state_ = seen->state;
}

void Operations::on_progress() {
  context_.logs.say(LogLevel::kWarning, "the job moves again", true);
  if (std::exchange(has_told_hang_, false)) context_.hook.run("recovery", "the job moves again");
}

void Operations::answer(const NodeRequest& request, const Responder::Reply& reply) {
  using enum NodeRequest::Kind;
  if (request.kind == kRollCall) {
    reply("here");
  } else if (request.kind == kStacks || request.kind == kStacksOfAHang) {
    inspector_.inspect(request.kind == kStacksOfAHang, [this, reply](std::vector<RankState> ranks) {
      for (RankState& rank : ranks)
        rank.is_node_moving = context_.supervisor.watchdog().is_moving();
      reply(encode_ranks(std::move(ranks)));
    });
  } else if (request.kind == kSave) {
    const auto patience =
        std::clamp<std::int64_t>(parse_integer(request.body).value_or(0), 0, INT32_MAX);
    context_.supervisor.asked_saves().ask(
        std::chrono::milliseconds(patience),
        [reply](const SaveAnswer& answer) { reply(answer.encode()); });
  } else if (request.kind == kHang) {
    announce_hang(decode_diagnosis(request.body));
  }
}

void Operations::send(NodeRequest request, Inquiry::Options options) {
  inquiries_.remove_if(std::mem_fn(&Inquiry::is_over));
  inquiries_.emplace_back(context_.loop, context_.rendezvous.store(), keys_, std::move(request),
                          std::move(options));
}

/// Of the nodes that notice a hang together, the first gathers all stacks and tells the others.
void Operations::diagnose_hang(Duration quiet, bool is_kill_due) {
  if (!state_) return;
  const auto conclude = [this, quiet, is_kill_due,
                         state = state_](const Inquiry::Answers& answers) {
    if (state_->generation != state->generation || state_->phase != state->phase) return;
    const JobStacks found = read_answers(state->roster, answers);
    Diagnosis diagnosis;
    if (is_kill_due || std::ranges::any_of(found.ranks, &RankState::is_stopped) ||
        std::ranges::none_of(found.ranks, &RankState::is_node_moving)) {
      diagnosis = diagnose(found.ranks, found.silent_nodes);
      if (diagnosis.finding.empty()) return;
      diagnosis.quiet = seconds_text(quiet);
      has_told_hang_ = true;
      context_.hook.run("hang",
                        concat("no progress for ", diagnosis.quiet, ": ", diagnosis.finding),
                        {{"log", diagnosis.stacks}});
    }
    send({NodeRequest::Kind::kHang, encode_diagnosis(diagnosis)},
         {.timeout = 1s, .is_enough = [](const Inquiry::Answers&) { return false; }});
  };
  send({NodeRequest::Kind::kStacksOfAHang},
       {.timeout = kTimeForAllStacks,
        .name = concat("hang-", state_->generation),
        .is_enough = [state = state_](
                         const auto& answers) { return have_all_answered(state->roster, answers); },
        .on_end = conclude});
}

void Operations::announce_hang(const Diagnosis& diagnosis) {
  if (diagnosis.quiet.empty()) return context_.supervisor.watchdog().note_no_hang();
  context_.recorder.note_hang();
  const std::string text =
      concat("no progress for ", diagnosis.quiet, ": ", diagnosis.finding, "\n    ",
             replace_all(std::string(trim(diagnosis.stacks)), "\n", "\n    "));
  context_.logs.say(LogLevel::kWarning, text, true);
  context_.recorder.note_notice(text);
  context_.supervisor.watchdog().note_diagnosis(diagnosis);
}

}  // namespace convoy::launch
