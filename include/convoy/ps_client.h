#pragma once

// Parameter servers' tables as raw arrays. This needs no torch: link Convoy::ps.

#include <convoy/error.h>
#include <convoy/ps_options.h>

#include <memory>
#include <span>

namespace convoy::ps {

/// A connection to each server. Copies share them, and threads take turns.
///
/// Arrays are row-major, with a row for each key. Keys may repeat. A call that is refused for its
/// arguments changes nothing. A broken connection is made again, and no request applies twice.
class Client {
 public:
  using Keys = std::span<const std::int64_t>;

  struct Gradient {
    std::string table;
    Keys keys;  ///< None for a dense table.
    std::span<const float> values;
  };

  struct Lookup {
    std::string table;
    Keys keys;  ///< None for a dense table.
    std::span<float> out;
    bool create = true;
  };

  /// Returns once all servers have answered.
  explicit Client(const ClientOptions& options);

  /// Makes a sparse table. One that exists must have this `dim` and optimizer, keeps its rows, and
  /// takes the other options.
  void create_table(const std::string& table, std::int64_t dim,
                    const TableOptions& options = {}) const;
  /// Makes a dense table: one vector that is split over the servers. As with `create_table`, it may
  /// exist already. Trainers call it together, and rank 0's `initial` is used.
  void create_dense(const std::string& table, std::span<const float> initial,
                    const TableOptions& options = {}) const;
  void set_lr(const std::string& table, double lr) const;
  [[nodiscard]] TableInfo info(const std::string& table) const;

  /// Without `create`, a missing row reads as if it had just been created, but is not stored.
  void pull(const std::string& table, Keys keys, std::span<float> out, bool create = true) const;
  /// Several batches, of any tables, in one round trip.
  void pull(std::span<const Lookup> lookups) const;
  /// The optimizer's state: AdaGrad's sums, or Adam's means and then its squares.
  void pull_state(const std::string& table, Keys keys, std::span<float> out) const;
  void pull_dense(const std::string& table, std::span<float> out) const;

  /// One step. The gradients of equal keys in a table are added.
  void push(std::span<const Gradient> gradients) const;
  /// The same, and in the same round trip the pull that follows it.
  void push(std::span<const Gradient> gradients, std::span<const Lookup> next) const;
  void push(const std::string& table, Keys keys, std::span<const float> gradients) const;
  /// Sets rows, ignoring the admission rule, and leaves their optimizer state unchanged. A dense
  /// table takes no keys.
  void assign(const std::string& table, Keys keys, std::span<const float> rows) const;

  /// Drops rows and frees their memory. Returns how many. One client calls it.
  [[nodiscard]] std::int64_t shrink(const std::string& table, const ShrinkOptions& options) const;

  /// Stores all tables in a path or URL that the servers reach too, and returns the rows written.
  /// One client calls it. Others may go on pushing: each server saves its tables as they stood when
  /// the call reached it.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  std::int64_t save(const std::string& directory, std::int64_t step,
                    const SaveOptions& options = {}) const;
  /// Loads the newest whole save, from any number of servers. Returns its step, or nothing.
  [[nodiscard]] std::optional<std::int64_t> load(const std::string& directory) const;

  /// All trainers must set the same mode.
  void set_mode(const ModeOptions& options) const;
  /// Waits for the trainers that have neither finished nor died. Their pushes have then applied.
  void barrier() const;
  /// Finishes: nobody waits for this trainer any more. The last copy's destructor does so too.
  void close() const;

  /// Not for users.
  class State;
  explicit Client(std::shared_ptr<State> state) : state_(std::move(state)) {}
  [[nodiscard]] State& state() const { return *state_; }

 private:
  std::shared_ptr<State> state_;
};

}  // namespace convoy::ps
