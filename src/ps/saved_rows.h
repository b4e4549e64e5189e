#pragma once

#include <atomic>
#include <deque>

#include "ps/rows.h"

namespace convoy::ps {

/// Rows that a save can read as they stood at one moment, while they go on changing.
///
/// `begin_save` flips the *generation*. A row whose head still has the old generation has not been
/// taken yet. The save's scan takes it, or else `before_change` does, by putting a copy into a
/// queue. Either way each row is taken once, in no particular order.
class SavedRows : public Rows {
 public:
  using Rows::Rows;

  /// Like Rows::add, for a row that no save has.
  float* add_unsaved(Key key);
  /// Call it while no other thread uses these rows, some of which may be null. Threads may call it
  /// side by side for different rows.
  void before_change(std::span<float* const> rows);
  /// Like Rows::keep_if, and keeps the count of unsaved rows. No save may be running.
  void retain(const std::function<bool(float*)>& wanted);
  [[nodiscard]] std::size_t unsaved() const { return unsaved_; }

  /// Returns how many rows the save will get. No other thread may use any row meanwhile.
  std::size_t begin_save(bool only_unsaved);
  /// Writes up to `most` of the save's rows to `out`, each with its head, and returns how many. It
  /// looks at only a few rows, and no other thread may use any meanwhile.
  std::size_t scan(std::byte* out, std::size_t most);
  [[nodiscard]] bool is_scanned() const { return scanned_ == size_at_save_; }
  /// Like `scan`, for the queued copies, and beside any other thread.
  std::size_t dequeue(std::byte* out, std::size_t most);
  [[nodiscard]] std::size_t queued_bytes() const { return queued_ * stride(); }

 private:
  struct Chunk {
    Memory memory;
    std::size_t capacity = 0;  ///< In rows, as the next is.
    std::size_t used = 0;
  };

  /// Marks the row as taken, and returns whether the save wants it.
  bool take(RowHead& head) const;
  void enqueue(const RowHead& head);

  std::atomic<std::size_t> unsaved_ = 0;
  bool generation_ = false;
  bool only_unsaved_ = false;
  std::size_t size_at_save_ = 0;
  std::size_t scanned_ = 0;
  std::mutex queue_mutex_;
  std::deque<Chunk> queue_;
  std::atomic<std::size_t> queued_ = 0;
};

}  // namespace convoy::ps
