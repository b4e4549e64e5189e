#pragma once

// What the workers of `job.steps` tell each other at a commit.

#include <string>
#include <vector>

#include "base/wire.h"
#include "recovery/step_decision.h"
#include "train/data/stream_position.h"
#include "train/reduce/step_buffers.h"

namespace convoy::train {

/// What a worker knows without waiting for its accelerator.
struct StepReport {
  recovery::StepVote vote;
  std::uint64_t summed_parameters = 0;  ///< A checksum of which parameters it sums.
  bool is_flushed = true;               ///< See GradientSum::flush.
  std::string used;                     ///< See GradientSum::used.
  BufferChanges changed_buffers;        ///< See StepBuffers::changed. Empty if it cannot win.
  std::vector<double> weights;          ///< Of its shards.
  std::vector<StreamRecord> records;    ///< Of its streams.

  void write(WireWriter& out) const;
  static StepReport read(WireReader& in);
};

/// What a worker knows once its shards have been computed.
struct StepResult {
  std::vector<double> weighted_losses;  ///< Of its shards.
  double busy_seconds = 0;

  void write(WireWriter& out) const;
  static StepResult read(WireReader& in);
};

/// How long the median worker would have been busy with a step of `shards` shards. This lets a node
/// detect a slow worker, and a worker does not count as slow for having more shards.
double usual_busy_seconds(const std::vector<StepResult>& results, std::size_t shards);

}  // namespace convoy::train
