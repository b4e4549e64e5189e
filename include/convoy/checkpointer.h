#pragma once

#include <convoy/checkpoint_options.h>
#include <convoy/state.h>

#include <memory>

namespace convoy {
namespace train {
class Checkpoints;
}

/// Saves a state for the price of a copy in memory, and loads the newest that is whole.
///
/// All ranks of the job call `save`, `load` and `prepare` together, each from one thread. What
/// is equal on all ranks is stored once. Each rank keeps its own value of what is marked
/// `per_rank`, and of what a comparison between the ranks finds to differ.
class Checkpointer {
 public:
  /// `directory` is a local path or a URL. The job is that of `convoy::init()`.
  explicit Checkpointer(const std::string& directory, const CheckpointOptions& options = {});

  /// Returns once the state is copied. Also throws if an earlier save could not be stored.
  void save(std::int64_t step, const State& state);

  /// Returns once the last save is committed, or throws why it is not.
  void wait();

  /// Fills `state` and returns the step, or nothing where there is no checkpoint. On a mismatch it
  /// throws and has changed nothing.
  std::optional<std::int64_t> load(const State& state,
                                   std::optional<std::int64_t> step = std::nullopt);

  /// Readies memory in the background, so that the first save is as quick as the later ones.
  void prepare(const State& state);

  /// Waits, and leaves the directory to other jobs. The destructor does so too, without throwing.
  void close();

 private:
  std::shared_ptr<train::Checkpoints> core_;
};

}  // namespace convoy
