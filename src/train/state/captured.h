#pragma once

// Turns torch's tensors into a checkpoint's bytes. Both front ends use this.

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include "checkpoint/loader.h"
#include "checkpoint/saver.h"
#include "train/state/overlapped_copy.h"
#include "train/state/stored.h"

namespace convoy::train {

/// A state's tensors, by reference, and its other values.
class Captured : public checkpoint::Contents {
 public:
  explicit Captured(int rank) : rank_(rank) {}
  Captured(const Captured&) = delete;
  Captured& operator=(const Captured&) = delete;

  /// One box of a sharded tensor, and where it begins in the rank's local tensor.
  struct LocalBox {
    checkpoint::Box box;
    checkpoint::Shape local_offsets;
  };

  /// Returns the name that the tensor gets: its path, made unique. Throws, naming the path, if it
  /// cannot be stored.
  std::string add(const std::string& path, const at::Tensor& tensor, checkpoint::Sharing sharing,
                  checkpoint::Comparison comparison = checkpoint::Comparison::kChecksum);
  /// Like `add`, for this rank's part of a tensor of the shape `whole`. Needs at least one box.
  std::string add_shard(const std::string& path, const at::Tensor& local,
                        checkpoint::Sharing sharing, checkpoint::Comparison comparison,
                        const checkpoint::Shape& whole, const std::vector<LocalBox>& boxes);

  void copy(std::size_t tensor, std::int64_t first_row, std::int64_t rows, std::byte* out) override;
  void finish_copies() override;
  bool defer_copy(std::size_t tensor, std::int64_t first_row, std::int64_t rows,
                  std::byte* out) override;
  void guard_deferred() override { overlapped_.value().guard(); }
  bool copy_deferred() override { return overlapped_.value().run(); }
  /// An accelerator hashes its own tensors, and only the results cross to the host.
  std::vector<std::uint64_t> checksums(const std::vector<std::size_t>& indices,
                                       std::optional<std::uint64_t> sample_seed) override;

  /// Returns one checksum over the tensors that should be equal on all ranks.
  std::uint64_t checksum();

  std::uint64_t bytes_to_come = 0;  ///< An estimate of optimizer state that does not exist yet.

 private:
  using Identity = std::tuple<const void*, std::int64_t, at::ScalarType, checkpoint::Shape,
                              checkpoint::Shape, int>;

  [[nodiscard]] at::Tensor rows_of(std::size_t tensor, std::int64_t first_row,
                                   std::int64_t rows) const;

  int rank_;
  std::vector<at::Tensor> sources_;
  std::set<std::string> names_{"__metadata__"};
  std::map<Identity, std::string> known_;
  std::map<c10::DeviceIndex, c10::Stream> streams_;  ///< Those on which the tensors were made.
  std::map<c10::DeviceIndex, DeviceReader> readers_;
  std::optional<OverlappedCopy> overlapped_;
};

/// Callbacks through which the core saves and restores a state that a front end holds.
struct StateAdapter {
  std::function<void(Captured*)> capture;
  /// Validates and reads a checkpoint without changing the state. Returns the action that applies
  /// it.
  std::function<std::function<void()>(const Stored*)> stage;
  /// The state of the language's own random generators.
  std::function<std::string()> get_random = [] { return std::string(); };
  std::function<void(const std::string&)> set_random = [](const std::string&) {};
  /// Asked once a batch. False while gradients have been accumulated for an update still to come.
  std::function<bool()> is_settled = [] { return true; };
  /// Applies what the optimizers hold back. A loop that has run to its end calls it on all ranks.
  std::function<void()> flush = [] {};
  /// Returns the action that puts the optimizers' rates and the schedulers back as they are now.
  std::function<std::function<void()>()> note_rates = [] { return std::function<void()>([] {}); };
  /// Whether other processes are still storing their part of the last save.
  std::function<bool()> is_storing = [] { return false; };
  /// False if a part of the state lives in other processes, where only a save can keep it.
  bool allows_snapshots = true;
};

}  // namespace convoy::train
