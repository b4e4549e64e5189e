#pragma once

#include <convoy/checkpoint_options.h>
#include <convoy/state.h>

#include <memory>

namespace convoy {
namespace train {
class Checkpoints;
}

/// Saves a state, blocking only for a copy in memory, and loads the newest intact checkpoint.
///
/// All ranks of the job call `save`, `load` and `prepare` together, each from one thread. Values
/// that are equal on all ranks are stored once. A value is stored for each rank if it is marked
/// `per_rank`, or if a comparison finds that it differs between the ranks.
class Checkpointer {
 public:
  /// `directory` is a local path or a URL. The job is that of `convoy::init()`.
  explicit Checkpointer(const std::string& directory, const CheckpointOptions& options = {});

  /// Returns once the state is copied. Also throws if an earlier save could not be stored.
  void save(std::int64_t step, const State& state);

  /// Returns once the last save is committed, or throws the error that prevented that.
  void wait();

  /// Fills `state` and returns the step, or nothing where there is no checkpoint. On a mismatch it
  /// throws and has changed nothing.
  std::optional<std::int64_t> load(const State& state,
                                   std::optional<std::int64_t> step = std::nullopt);

  /// Readies memory in the background, so that the first save is as quick as the later ones.
  void prepare(const State& state);

  /// Waits for the last save, and releases the directory for other jobs. The destructor does so
  /// too, without throwing.
  void close();

 private:
  std::shared_ptr<train::Checkpoints> core_;
};

}  // namespace convoy
