#pragma once

// Turns a checkpoint's bytes into torch's tensors. Both front ends use this.

#include <ATen/core/Tensor.h>

#include "checkpoint/reading.h"

namespace convoy::train {

/// What one rank sees of a checkpoint. It must not outlive the Reading; its tensors may.
class Stored {
 public:
  /// `ranks` is the number of ranks that load.
  Stored(const checkpoint::Reading& reading, int rank, int ranks = 1)
      : reading_(reading), rank_(rank), ranks_(ranks) {}

  [[nodiscard]] const checkpoint::Manifest& manifest() const { return reading_.manifest(); }
  [[nodiscard]] const checkpoint::Reading& reading() const { return reading_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] bool has_other_rank_count() const { return ranks_ != manifest().world_size; }

  /// The state as this rank saved it, or as rank 0 did if the checkpoint has fewer ranks.
  [[nodiscard]] std::string state() const;
  /// This rank's own values. Nothing if the checkpoint has fewer ranks.
  [[nodiscard]] std::optional<std::string> own() const;

  /// Returns the name under which a tensor is stored. Tied tensors resolve to the same name.
  [[nodiscard]] std::string resolve(const std::string& name) const {
    return reading_.resolve(name, rank_);
  }
  [[nodiscard]] checkpoint::Shape shape_of(const std::string& name) const;
  [[nodiscard]] at::ScalarType type_of(const std::string& name) const;

  /// Whether the ranks that saved the tensor differed in it, and another number of ranks loads it.
  [[nodiscard]] bool cannot_reshard(const std::string& name) const;
  /// Reports a value that differed between ranks and is loaded by another number of ranks. Throws
  /// if training depends on the value (`is_essential`), and otherwise warns once.
  void note_unsharable(const std::string& path, bool is_essential) const;

  /// Throws, naming the path, unless the stored tensor can be copied into one like this.
  void check_fits(const std::string& name, const std::string& path, const checkpoint::Shape& shape,
                  std::optional<at::ScalarType> type) const;

  /// CPU tensors over the checkpoint's own memory: copy what is to be kept.
  [[nodiscard]] std::vector<at::Tensor> fetch(std::vector<checkpoint::Request> requests) const;

  std::string origin;  ///< The checkpoint's directory, if `--resume-from` has chosen it.

 private:
  const checkpoint::Reading& reading_;
  int rank_;
  int ranks_;
  mutable bool has_warned_ = false;
};

/// Throws, naming the path, unless the shapes are equal and the types are equal or both floating.
void check_fits(const std::string& path, const checkpoint::Shape& shape, at::ScalarType type,
                const checkpoint::Shape& stored_shape, at::ScalarType stored_type);

/// A type's name in a checkpoint. Nothing for one that a checkpoint cannot hold.
std::optional<std::string> stored_name_of(at::ScalarType type);

}  // namespace convoy::train
