#pragma once

#include "checkpoint/comparison.h"
#include "checkpoint/slots.h"
#include "checkpoint/writer.h"

namespace convoy::checkpoint {

/// Copies a state into one of a rank's two snapshots, and has a Writer store it if it is a
/// checkpoint.
///
/// A copy never goes into the snapshot that is being stored, or into the last one that was
/// mirrored. Otherwise it replaces the older of the two. It begins only once all ranks have ended
/// the copy before, so that at any instant one step is whole on all ranks.
class Saver {
 public:
  using Capture = std::function<std::shared_ptr<Contents>()>;

  enum class Outcome : std::uint8_t { kStoring, kCommitted, kDropped };

  /// All ranks construct it together, and rank 0 claims the directory. `writers` is a second
  /// communicator among the same ranks, for the writer thread. Independent ranks construct it
  /// alone, with one rank as `writers`, and then call `follow_team`.
  Saver(Directory directory, SaverOptions options, std::shared_ptr<Peers> callers,
        std::shared_ptr<Peers> writers, SaverTeam team = {});
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  /// Finishes storing. A failure that has not been thrown yet is reported through `notes`.
  ~Saver();

  /// Call it whenever `callers` has become other ranks. One of them must hold the claim.
  void follow_team(const SaverTeam& team);
  /// The highest claim that this rank has heard of.
  [[nodiscard]] std::int64_t claim_number() const {
    return claim_ ? claim_->number() : claim_number_;
  }

  /// Independent ranks call it together after a save, until that has ended. Throws on all ranks if
  /// the save has failed.
  Outcome confirm();
  [[nodiscard]] bool is_unconfirmed() const { return unconfirmed_.has_value(); }

  /// Readies memory for such a state, and `more` bytes of it that do not exist yet.
  void prepare(const std::vector<TensorInfo>& tensors, std::uint64_t more = 0);

  /// All ranks call it together. Throws on all if `capture` throws on one, or if an earlier save
  /// has failed since; the next call then tries again. With `may_overlap`, the copy may go on
  /// after the call has returned.
  void save(std::int64_t step, const Capture& capture, bool may_overlap = false) {
    take(step, capture, true, may_overlap);
  }

  /// Whether this rank has a slot ready, and its last mirror is complete. It needs `prepare`.
  bool can_take_snapshot();
  /// Like `save`, but stores nothing. Call it only if all ranks can take a snapshot. The snapshot
  /// counts only once `keep_snapshot` has followed. Any other call discards it.
  void take_snapshot(std::int64_t step, const Capture& capture) {
    take(step, capture, false, true);
  }
  void keep_snapshot();

  /// Checkpoints that retention must not count. Call it while nothing is being stored.
  void note_damaged(const std::set<Id>& ids) { writer_->note_damaged(ids); }

  /// Whether the next `save` or `wait` will throw for an earlier save.
  bool has_failed() { return writer_->has_failed(); }
  /// Whether a save was dropped since the last call, because the state changed during its copy.
  bool take_dropped() { return writer_->take_dropped(); }

  /// Returns once the last save is committed, or throws the error that prevented that.
  void wait();
  /// After `wait`: false on all ranks if the last save was dropped.
  [[nodiscard]] bool is_last_committed() const { return writer_->has_committed(submitted_); }

 private:
  struct Sealed {
    std::size_t slot;
    bool is_mirrored;
  };

  struct Unconfirmed {
    Label label;
    TimePoint start;
    std::optional<std::size_t> slot;
  };

  void take(std::int64_t step, const Capture& capture, bool is_checkpoint, bool may_overlap);
  /// Completes the task's label. `is_mirrored` gets the same value on all ranks. Returns null on
  /// all ranks if the snapshot is left out.
  std::shared_ptr<Contents> capture_together(Writer::Task& task, const Capture& capture,
                                             bool& is_mirrored);
  void check_alike(const std::vector<std::string>& summaries, const std::string& structure);
  void compare_ranks(Contents& contents, std::uint64_t structure, bool is_checkpoint);
  void follow_layout(const std::vector<TensorInfo>& tensors, int rank, int size);
  /// Returns false if this rank has no part in the checkpoint.
  bool begin_independent_save(Label& label, const Contents& contents);

  bool is_being_mirrored();
  std::optional<std::size_t> slot_for_snapshot(std::uint64_t bytes);
  /// Gives the task a slot, and returns where its part goes. Returns null if memory is short.
  std::byte* begin_snapshot(Writer::Task& task, std::uint64_t bytes);
  /// Runs on another thread if there is a `deferred` copy.
  std::optional<Sealed> conclude_copy(std::unique_ptr<Writer::Task> task, Contents* deferred,
                                      const std::string& label, bool is_mirrored,
                                      std::future<bool> is_kept);
  void finish_copy();
  void store_from_tensors(std::unique_ptr<Writer::Task> task,
                          const std::shared_ptr<Contents>& contents);

  Directory directory_;
  SaverOptions options_;
  std::shared_ptr<Peers> callers_;
  std::optional<DirectoryClaim> claim_;
  SaverTeam team_;
  std::int64_t claim_number_ = 0;
  std::int64_t sequence_ = 0;   ///< Of the last save.
  std::int64_t submitted_ = 0;  ///< The sequence of the last save in which this rank had a part.
  std::optional<Unconfirmed> unconfirmed_;
  bool has_had_team_ = false;
  bool do_all_see_directory_ = false;
  RankComparison comparison_;
  std::shared_ptr<const std::vector<TensorInfo>> tensors_;
  std::shared_ptr<const Layout> layout_;
  std::pair<int, int> layout_place_;  ///< The rank and the size for which `layout_` was planned.

  Slots slots_;
  std::uint64_t expected_bytes_ = 0;
  std::optional<std::size_t> newest_;
  std::optional<std::size_t> mirrored_;
  std::array<bool, 2> announced_{};
  std::shared_ptr<Contents> copied_;
  std::optional<std::promise<bool>> is_kept_;
  std::future<std::optional<Sealed>> copying_;

  bool told_of_differences_ = false;
  bool told_of_shortage_ = false;
  bool told_of_no_snapshots_ = false;
  bool has_sealed_in_team_ = false;
  bool told_of_whole_ = false;
  std::optional<Writer> writer_;
};

}  // namespace convoy::checkpoint
