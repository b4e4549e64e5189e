#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "collective/group.h"
#include "train/comm/gloo.h"
#include "train/comm/work_queue.h"

namespace convoy::train {

/// The element type as which a dense CPU tensor travels, if shared memory can carry it.
std::optional<collective::DataType> data_type_of(const at::Tensor& tensor);

/// Blocking collectives on dense CPU tensors among the ranks of one group.
///
/// Ranks that share a machine use its memory. Between machines, the first rank of each, its leader,
/// uses Gloo. The leaders compare calls before they send data, since Gloo answers a mismatch with
/// a hang or an abort.
class Communicator {
 public:
  Communicator(const StorePtr& store, int rank, int size, std::chrono::milliseconds timeout);

  [[nodiscard]] bool on_one_machine() const { return leaders_.size() == 1; }

  /// How many ranks share this machine.
  [[nodiscard]] int neighbours() const { return static_cast<int>(neighbours_.size()); }

  /// A Gloo group of all ranks, for the operations that are not here.
  [[nodiscard]] c10d::Backend& gloo() const { return *everyone_; }

  void barrier();
  void all_reduce(const at::Tensor& tensor, collective::ReduceOp op);
  void broadcast(const at::Tensor& tensor, int root);
  void all_gather(const std::vector<at::Tensor>& outputs, const at::Tensor& input);
  void reduce_scatter(const at::Tensor& output, const std::vector<at::Tensor>& inputs,
                      collective::ReduceOp op);

  /// Zeroed tensors in shared memory. On one machine `all_reduce` reduces any of them where it
  /// lies.
  std::vector<at::Tensor> allocate(std::int64_t count, at::ScalarType type, std::uint8_t copies);

  void set_timeout(std::chrono::milliseconds timeout);

  /// Fails the running collective and all later ones. Any thread may call this.
  void abandon(const Error& error);

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Shared {
    WeakTensor tensor;
    std::weak_ptr<collective::SharedBuffer> buffer;
    std::uint8_t copy = 0;
  };

  void agree_across_machines(const collective::Call& call);
  void reduce_across_machines(const at::Tensor& data, collective::ReduceOp op);
  void as_leader(const std::function<void()>& action);
  void finish(const WorkPtr& work);

  int rank_;
  std::vector<int> machine_of_;  ///< By rank: an index into `leaders_`.
  std::vector<int> leaders_;
  std::vector<int> neighbours_;  ///< The ranks on this machine.
  BackendPtr everyone_;
  BackendPtr between_machines_;  ///< On leaders only.
  std::optional<collective::Group> local_;
  std::map<const c10::TensorImpl*, Shared> shared_;
  std::atomic<bool> abandoned_ = false;
};

}  // namespace convoy::train
