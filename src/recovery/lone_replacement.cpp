#include "recovery/lone_replacement.h"

namespace convoy::recovery {

LoneReplacement::LoneReplacement(const membership::Policy& policy,
                                 const membership::JobState& state)
    : budget_(policy) {
  budget_.follow(state.restarts, state.max_restarts);
}

void LoneReplacement::note_offer(const std::string& label, bool is_replaceable) {
  slots_[label].is_replaceable = is_replaceable;
  if (is_replaceable) ++slots_[label].offers;
}

bool LoneReplacement::replaces(const std::string& label, const membership::Failure& failure,
                               bool has_any_finished) {
  Slot& slot = slots_[label];
  // An error of the script's own would only come again.
  const bool was_signal = failure.exit_code > 128;
  if (!slot.is_replaceable || has_any_finished || failure.bystander || !was_signal) return false;
  return budget_.charge(slot.failures, slot.offers) == RestartBudget::Verdict::kReplace;
}

}  // namespace convoy::recovery
