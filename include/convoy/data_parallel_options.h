#pragma once

namespace convoy {

struct DataParallelOptions {
  /// A bucket of gradients closes once it holds this many MiB.
  double comm_buffer_size = 25;
  /// The same for the bucket that is reduced last, which holds the first layers.
  double last_comm_buffer_size = 1;
  /// Lets a backward pass leave out parameters. Without it, that is an error.
  bool find_unused_parameters = false;
  /// Gives all ranks rank 0's buffers after each backward pass that averages gradients.
  bool broadcast_buffers = true;
};

}  // namespace convoy
