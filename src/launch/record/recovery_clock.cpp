#include "launch/record/recovery_clock.h"

#include <algorithm>

namespace convoy::launch {

void RecoveryClock::note_loss(double time, std::int64_t step) {
  const Recovery before = present_.value_or(Recovery{time, time});
  present_ = {std::min(before.began_at, time), std::max(before.stopped_at, time),
              std::max(before.reached, step)};
}

void RecoveryClock::note_start(int worker, double time, bool is_warm) {
  if (!present_ || present_->worker) return;
  present_->worker = worker;
  present_->started_at = time;
  present_->is_warm = is_warm;
}

void RecoveryClock::note_restore(int worker, const protocol::Restored& restored) {
  if (!present_ || present_->worker != worker) return;
  present_->load_seconds += restored.seconds;
  if (restored.checkpoint >= 0) present_->restored = restored;
}

telemetry::Note RecoveryClock::finish(std::optional<double> first_step, bool is_live) {
  const Recovery done = std::exchange(present_, std::nullopt).value();
  const double end = std::max(first_step.value_or(0), done.started_at);
  telemetry::Note note{telemetry::note::kRecovery,
                       {{"worker", static_cast<double>(done.worker.value())},
                        {"seconds", end - done.began_at},
                        {"stop", done.stopped_at - done.began_at},
                        {"start", done.started_at - done.stopped_at},
                        {"workers", done.is_warm ? "warm" : "cold"}},
                       end};
  if (!first_step) return note;
  const double load = std::min(done.load_seconds, end - done.started_at);
  note.fields.insert({{"set_up", end - done.started_at - load}, {"load", load}});
  note.fields["from"] = done.restored ? done.restored->source : is_live ? "peer" : "nothing";
  const std::int64_t step = done.restored ? done.restored->steps : 0;
  if (done.restored) note.fields["step"] = static_cast<double>(step);
  if (done.restored || !is_live)
    note.fields["redone"] = static_cast<double>(std::max<std::int64_t>(done.reached - step, 0));
  return note;
}

}  // namespace convoy::launch
