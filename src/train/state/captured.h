#pragma once

// Between torch's tensors and a checkpoint's bytes. The two languages' fronts stand on this.

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include "checkpoint/loader.h"
#include "checkpoint/saver.h"

namespace convoy::train {

/// A state's tensors, by reference, and its other values.
class Captured : public checkpoint::Contents {
 public:
  explicit Captured(int rank) : rank_(rank) {}

  /// Returns the name that the tensor gets: its path, made unique. Throws, naming the path, if it
  /// cannot be stored. A shard comes with the whole tensor's shape and its own offsets.
  std::string add(const std::string& path, const at::Tensor& tensor, checkpoint::Sharing sharing,
                  const checkpoint::Shape& whole = {}, const checkpoint::Shape& offsets = {});

  void copy(std::size_t tensor, std::int64_t first_row, std::int64_t rows, std::byte* out) override;

  /// Of the tensors that all ranks should have alike.
  std::uint64_t checksum();

  std::uint64_t bytes_to_come = 0;  ///< A guess at what an optimizer has not created yet.

 private:
  using Identity = std::tuple<const void*, std::int64_t, at::ScalarType, checkpoint::Shape,
                              checkpoint::Shape, int>;

  void copy_from_accelerator(const at::Tensor& source, std::byte* out);

  int rank_;
  std::vector<at::Tensor> sources_;
  std::set<std::string> names_{"__metadata__"};
  std::map<Identity, std::string> known_;
  std::map<c10::DeviceIndex, c10::Stream> streams_;  ///< Those on which the tensors were made.
};

/// What one rank sees of a checkpoint. It must not outlive the Reading; its tensors may.
class Stored {
 public:
  Stored(const checkpoint::Reading& reading, int rank) : reading_(reading), rank_(rank) {}

  [[nodiscard]] const checkpoint::Manifest& manifest() const { return reading_.manifest(); }
  [[nodiscard]] const checkpoint::Reading& reading() const { return reading_; }
  [[nodiscard]] int rank() const { return rank_; }

  /// This rank's own values. Nothing if the checkpoint has fewer ranks.
  [[nodiscard]] std::optional<std::string> own() const;

  /// Equal for tensors that were tied.
  [[nodiscard]] std::string resolve(const std::string& name) const {
    return reading_.resolve(name, rank_);
  }
  [[nodiscard]] checkpoint::Shape shape_of(const std::string& name) const;

  /// Throws, naming the path, unless the stored tensor can be copied into one like this.
  void check_fits(const std::string& name, const std::string& path, const checkpoint::Shape& shape,
                  std::optional<at::ScalarType> type) const;

  /// CPU tensors over the checkpoint's own memory: copy what is to be kept.
  [[nodiscard]] std::vector<at::Tensor> fetch(std::vector<checkpoint::Request> requests) const;

 private:
  const checkpoint::Reading& reading_;
  int rank_;
};

/// Throws, naming the path, unless the shapes are equal and the types are or both are floating.
void check_fits(const std::string& path, const checkpoint::Shape& shape, at::ScalarType type,
                const checkpoint::Shape& stored_shape, at::ScalarType stored_type);

/// How the core reaches a state that a front holds.
struct Front {
  std::function<void(Captured*)> capture;
  /// Checks and reads, and returns the action that changes the state.
  std::function<std::function<void()>(const Stored*)> stage;
  /// The state of the language's own random generators.
  std::function<std::string()> get_random = [] { return std::string(); };
  std::function<void(const std::string&)> set_random = [](const std::string&) {};
  /// Asked once a batch. False while gradients have been accumulated for an update still to come.
  std::function<bool()> is_settled = [] { return true; };
  /// Applies what the optimizers hold back. A loop that has run to its end calls it on all ranks.
  std::function<void()> flush = [] {};
};

}  // namespace convoy::train
