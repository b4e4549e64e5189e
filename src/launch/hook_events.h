#pragma once

#include <set>

#include "launch/cluster/requests.h"
#include "launch/record/event_hook.h"
#include "launch/record/recorder.h"
#include "membership/messages.h"

namespace convoy::launch {

/// Chooses the failures, recoveries, NaNs and ends for which this node runs `--on-event`, so that a
/// job of many nodes reports each of them once.
class HookEvents {
 public:
  struct Context {
    const JobSpec& spec;
    const std::string& node_id;
    Recorder& recorder;
    EventHook& hook;
    std::function<void(NodeRequest, Inquiry::Options)> send;  ///< Starts an Inquiry.
  };

  explicit HookEvents(const Context& context);
  HookEvents(const HookEvents&) = delete;
  HookEvents& operator=(const HookEvents&) = delete;
  ~HookEvents();

  void on_event(const membership::Event& event);

 private:
  void tell_losses(const membership::JobState& state);
  void tell_lost_store_host();
  void on_note(const telemetry::Note& note);
  void on_non_finite(const std::string& name, std::int64_t step);
  /// The leader runs `--on-event` for what all nodes see.
  [[nodiscard]] bool leads() const { return leader_ == context_.node_id; }
  [[nodiscard]] std::string end_text(const telemetry::Note& end) const;

  Context context_;
  membership::StatePtr state_;
  std::string leader_;
  std::set<std::string> lost_nodes_;
  std::string last_notice_;
  bool has_met_non_finite_ = false;
};

}  // namespace convoy::launch
