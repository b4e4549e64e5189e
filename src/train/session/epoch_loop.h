#pragma once

#include "recovery/step_decision.h"
#include "train/session/training_session.h"

namespace convoy::train {

/// The core of `job.epochs` and `job.batches`: where to resume, and when the ranks save or stop.
///
/// An epoch is a sequence of *passes*, each over one loader. A checkpoint holds the random
/// generators' state from three moments: the start of the epoch, the start of the pass, and the
/// save. A resume restores these three in turn, so the script draws the same shuffle again.
class EpochLoop {
 public:
  /// `epochs` below 0 means no end. If the session has no checkpoints, the loop only counts.
  /// Otherwise all ranks construct it together, which claims the directory and loads the state,
  /// with the parameter servers' tables. With `is_skipped` it has no epochs.
  EpochLoop(std::unique_ptr<TrainingSession> session, std::int64_t epochs, StateAdapter adapter,
            bool is_skipped);
  EpochLoop(const EpochLoop&) = delete;
  EpochLoop& operator=(const EpochLoop&) = delete;
  ~EpochLoop() { close(); }

  /// Where a loop would resume.
  struct Place {
    std::int64_t epoch = 0;
    std::int64_t batches = 0;
    bool is_over = false;  ///< The checkpoint is from a later loop, and the rest is empty.
    std::string state;     ///< Rank 0's, as JSON.
  };
  /// Returns nothing if the script's loop of that number would begin afresh.
  static std::optional<Place> place_in(const checkpoint::Manifest& manifest, std::int64_t loop,
                                       std::int64_t ranks, std::int64_t batch_size);

  // A framework may call these before the first `next_epoch`.
  /// Begins there, since the framework has loaded a checkpoint of its own.
  void begin_at(std::int64_t epoch, std::int64_t batches);
  /// Undoes what the framework's set-up has done since the load: to the random generators, and with
  /// `state` to all else. After a resume inside an epoch, `begin_pass` does the latter.
  void repeat_load(bool state);
  /// For a framework that has no step left: the random generators become as they were at the save.
  void restore_last_random() const { restore(random_.now); }

  /// Ends the running epoch, if any, and returns the next epoch's number, or nothing at the end.
  /// May throw AgreedStop. `is_last` means that the script stops here for now, so the state is
  /// stored first.
  std::optional<std::int64_t> next_epoch(bool is_last = false);

  /// Returns how many batches the caller must skip before it calls `skipped`. Returns nothing if
  /// the checkpoint is from a later pass. `batch_size` is 0 if it is not known.
  /// `follows_script` is false if none of the script's code has run since the loop began.
  std::optional<std::int64_t> begin_pass(std::optional<double> save_interval,
                                         std::optional<std::int64_t> save_every,
                                         std::int64_t batch_size, bool follows_script = true,
                                         std::optional<std::int64_t> max_steps = {});
  void skipped();
  /// Says whether the time from now on counts as waiting for a loader.
  static void set_fetching(bool is_fetching);
  /// Before the script gets a batch. Only now does the snapshot after the batch before count: a
  /// restart from the very end of a pass would leave the script's loop without a single batch.
  void begin_batch();
  /// After the script has used a batch. Returns false if the pass ends here, and the loop with this
  /// epoch. May throw AgreedStop.
  bool finish_batch(bool is_last = false);
  /// Replaces `finish_batch` for a batch whose end is noticed only when its epoch ends. Never
  /// saves.
  void count_batch();

  /// Allocates snapshot memory for a state of the present size.
  void prepare();
  void close();

  [[nodiscard]] TrainingSession& session() const { return *session_; }
  [[nodiscard]] bool is_closed() const { return is_closed_; }
  [[nodiscard]] std::int64_t epochs() const { return epochs_; }
  [[nodiscard]] std::int64_t first_epoch() const { return first_epoch_; }
  [[nodiscard]] std::int64_t epoch() const { return epoch_; }
  [[nodiscard]] std::int64_t pass() const { return pass_; }
  [[nodiscard]] std::int64_t batches() const { return batches_; }
  /// Whether the running pass is the one in which the checkpoint was saved.
  [[nodiscard]] bool is_resuming() const { return resume_ && resume_->pass == pass_; }

 private:
  struct Randoms {
    std::string epoch;
    std::string pass;
    std::string now;
  };
  struct Resume {
    std::int64_t pass;
    std::int64_t batches;
    std::int64_t ranks;
    std::int64_t batch_size;

    /// The largest number of batches that covers no more samples than the saved run had seen.
    [[nodiscard]] std::int64_t batches_for(std::int64_t ranks_now, std::int64_t size_now) const;
  };

  void load();
  void load_again();
  std::function<void()> stage(const Stored& stored);
  [[nodiscard]] StateAdapter with_position(bool inside) const;
  [[nodiscard]] std::int64_t batches_to_skip() const;
  /// A save that is due only by its `interval` waits until the last one is stored.
  std::vector<recovery::StepVote> gather_votes(char place, bool is_save_needed, Duration interval,
                                               bool is_settled);
  /// Claims the directory, among the trainers that there are now.
  void claim();
  void save_after_epoch(bool is_final);
  void follow(const std::vector<recovery::StepVote>& votes, bool inside, bool is_final);
  /// With `waits`, it returns once the checkpoint is committed.
  void save(bool inside, bool waits);
  void restore(const std::string& random) const;
  [[nodiscard]] std::int64_t steps_done() const;
  void begin_accounting(bool is_in_pass);

  std::unique_ptr<TrainingSession> session_;
  std::int64_t epochs_;
  StateAdapter adapter_;

  bool is_over_;
  bool is_running_ = false;
  bool is_closed_ = false;
  std::int64_t first_epoch_ = 0;
  std::int64_t epoch_ = 0;
  std::int64_t pass_ = -1;
  std::int64_t batches_ = 0;
  std::int64_t first_batches_ = 0;  ///< From `begin_at`.
  std::int64_t batch_size_ = 0;
  std::int64_t all_batches_ = 0;
  std::int64_t saved_batches_ = 0;
  /// By the number of the pass, over all epochs. `max_steps` limits these.
  std::map<std::int64_t, std::int64_t> batches_of_pass_;
  std::optional<std::int64_t> max_steps_;
  bool is_cut_short_ =
      false;  ///< By `max_steps` or `job.stop`. The rest of the epoch is not saved.
  std::optional<Resume> resume_;
  Randoms random_;

  /// Whether TimeAccounting is counting this loop's steps. A step is a batch inside a pass, an
  /// optimizer's update outside a pass, or a whole epoch if it has neither.
  bool is_accounting_ = false;
  std::int64_t steps_at_opening_ = 0;

  Duration pass_interval_{};
  std::optional<std::int64_t> save_every_;
  bool may_snapshot_in_pass_ = false;
  bool is_owed_ = false;          ///< A save has been put off until the next update.
  bool has_seen_update_ = false;  ///< Some batch of the running epoch has ended with an update.
  bool has_checkpoint_ = false;   ///< This loop has saved or loaded a checkpoint.
};

}  // namespace convoy::train
