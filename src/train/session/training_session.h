#pragma once

#include "checkpoint/snapshot_budget.h"
#include "train/session/save_requests.h"
#include "train/state/checkpoints.h"
#include "train/state/save_policy.h"
#include "train/state/stop_signals.h"

namespace convoy::train {

/// One run of `job.epochs`, `job.batches` or `job.steps`. It has what the three share: how a loop
/// resumes, when a save is due, and how it stops on a signal. After each step or batch, the loop
/// gathers the ranks' votes and follows recovery::decide_step.
class TrainingSession {
 public:
  struct Resumed {
    enum class From : std::uint8_t { kNothing, kEarlierLoop, kThisLoop, kLaterLoop };
    From from = From::kNothing;
    std::int64_t step = 0;   ///< The checkpoint's.
    bool is_stored = false;  ///< It is the newest checkpoint of the directory.
    std::string source;      ///< For messages.
    std::string directory;   ///< The one that has the checkpoint.
  };

  /// `loop` says which of the script's loops this is. `save_interval` overrules the policy's.
  /// `unsaved` outlives the session, and says what the job's loops have left unsaved.
  TrainingSession(std::int64_t loop, SavePolicy policy, std::optional<double> save_interval,
                  at::Device device, std::shared_ptr<std::string> unsaved);

  [[nodiscard]] std::int64_t loop() const { return loop_; }
  [[nodiscard]] const SavePolicy& policy() const { return policy_; }
  [[nodiscard]] at::Device device() const { return device_; }

  /// Finds the newest snapshot or checkpoint, and loads it through `stage` if this loop saved it.
  /// The first loop also loads an imported one, and then counts as resumed from nothing.
  Resumed resume(const std::function<std::function<void()>(const Stored&)>& stage);

  /// From now on stop signals are only recorded. Also starts the interval until the first save.
  void begin();
  [[nodiscard]] bool is_save_due(Duration interval);
  void restart_clock() { last_save_ = Clock::now(); }
  void save(std::int64_t step, const StateAdapter& adapter);
  /// Whether the budget allows a snapshot now, and this rank is ready for one.
  bool is_snapshot_due(const std::function<StateAdapter()>& adapter);
  void take_snapshot(std::int64_t step, const StateAdapter& adapter);

  /// Calls `save`, then `close`, and then throws AgreedStop. `save` returns the saved position for
  /// a message to the user, or an empty text if this rank prints no message.
  [[noreturn]] void stop(int signal, const std::function<std::string()>& save,
                         const std::function<void()>& close);

  /// Waits for storage, and gives up the directory.
  void close_checkpoints();
  /// For a loop that the script leaves. `remedy` is a sentence.
  void note_unsaved(const std::string& position, std::int64_t saved_step, const char* remedy);
  void note_all_saved() { unsaved_->clear(); }
  void end() { signals_.reset(); }

  /// If the newest checkpoint is from a later loop, this loop loads its own last one. For that,
  /// each loop pins the last checkpoint of the loop before.
  bool restores_when_finished = false;
  /// Whether a checkpoint is for this loop, whichever loop has saved it.
  std::function<bool(const Stored&)> begins_anew = [](const Stored&) { return false; };
  /// Null without a directory.
  std::shared_ptr<Checkpoints> checkpoints;
  SaveRequests requests;

 private:
  std::int64_t loop_;
  SavePolicy policy_;
  at::Device device_;
  std::shared_ptr<std::string> unsaved_;
  std::optional<StopSignals> signals_;
  TimePoint last_save_;
  bool is_save_owed_ = false;  ///< The last one was dropped, or `convoy save` has asked for one.
  checkpoint::SnapshotBudget budget_;
};

}  // namespace convoy::train
