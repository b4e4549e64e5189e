#pragma once

#include <torch/version.h>

#include "train/comm/group_membership.h"
#include "train/comm/work_queue.h"
#include "train/compat/distributed.h"

namespace convoy::train {

/// Converts `op` to Convoy's ReduceOp. Returns nothing unless Convoy can apply it to all `tensors`.
std::optional<collective::ReduceOp> supported(const c10d::ReduceOp& op, at::TensorList tensors);

/// The c10d backend "convoy". It checks arguments, queues the collectives that its
/// Communicator supports, and passes the rest to Gloo. As the default group's backend it follows
/// `job.steps`: its collectives then run at once on the present generation's Communicator,
/// those on an accelerator's tensors too.
///
/// Where torch has two names for an operation, the older is overridden: the newer forwards to it.
class Backend : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;

  Backend(const StorePtr& store, int rank, int size, std::chrono::milliseconds timeout);
  ~Backend() override;

  /// A blocking `allreduce` that bypasses the dispatcher and creates no Work, since those cost more
  /// than reducing a few KiB. Returns false if it cannot handle this tensor.
  bool all_reduce_now(const at::Tensor& tensor, const c10d::ReduceOp& op);

  /// See Communicator::allocate. Every rank must call it.
  Tensors allocate_shared(std::int64_t count, at::ScalarType type, std::uint8_t copies);
  void follow(const std::shared_ptr<GroupMembership>& membership) { membership_ = membership; }
  /// The group's backend for its accelerator, to which `send` and `recv` go also inside a team.
  void set_device_backend(BackendPtr backend) { on_device_ = std::move(backend); }
  /// Unlike `getRank` and `getSize`, these follow the team.
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;

  [[nodiscard]] bool on_one_machine() const { return one_machine_; }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "convoy"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  std::uint64_t getSequenceNumberForGroup() override { return submitted_; }
  void setTimeout(std::chrono::milliseconds timeout) override;
  void abort() override;
  void shutdown() override;

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return by_torch(tensors, options, [&](auto& backend, const auto& chosen) {
      return backend.allreduce_sparse(tensors, chosen);
    });
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return by_torch(tensors, options, [&](auto& backend, const auto& chosen) {
      return backend.reduce(tensors, chosen);
    });
  }
  WorkPtr allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    return by_torch(inputs, options, [&](auto& backend, const auto& chosen) {
      return backend.allgather_coalesced(outputs, inputs, chosen);
    });
  }
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    return by_torch(inputs, options, [&](auto& backend, const auto& chosen) {
      return backend.gather(outputs, inputs, chosen);
    });
  }
#if CONVOY_HAS_GATHER_SINGLE
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& options) override {
    return by_torch(input, options, [&](auto& backend, const auto& chosen) {
      return backend.gather_single(output, input, chosen);
    });
  }
#endif
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    return by_torch(outputs, options, [&](auto& backend, const auto& chosen) {
      return backend.scatter(outputs, inputs, chosen);
    });
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_sizes,
                        std::vector<std::int64_t>& input_sizes,
                        const c10d::AllToAllOptions& options) override {
    return by_torch(input, options, [&](auto& backend, const auto& chosen) {
      return backend.alltoall_base(output, input, output_sizes, input_sizes, chosen);
    });
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return by_torch(inputs, options, [&](auto& backend, const auto& chosen) {
      return backend.alltoall(outputs, inputs, chosen);
    });
  }
  WorkPtr send(Tensors& tensors, int to, int tag) override {
    return for_messages(tensors).send(tensors, to, tag);
  }
  WorkPtr recv(Tensors& tensors, int from, int tag) override {
    return for_messages(tensors).recv(tensors, from, tag);
  }
  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return for_messages(tensors).recvAnysource(tensors, tag);
  }
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all) override {
    gloo().monitoredBarrier(options, wait_all);
  }

 private:
  [[nodiscard]] std::shared_ptr<Communicator> communicator() const;
  [[nodiscard]] c10d::Backend& gloo() const { return communicator()->gloo(); }
  [[nodiscard]] c10d::Backend& for_messages(const Tensors& tensors) const;
  /// Null unless this backend follows a team at present.
  [[nodiscard]] std::shared_ptr<GroupMembership> followed() const;
  /// Calls `start` with Gloo, or with the team's backend for the device of `tensors`.
  template <typename Choices, typename Start>
  WorkPtr by_torch(at::TensorList tensors, Choices options, const Start& start) {
    const std::shared_ptr<GroupMembership> membership = followed();
    if (!membership) return start(gloo(), options);
    options.asyncOp = true;  // Otherwise NCCL returns no Work to poll.
    return run_on_team(*membership, tensors.empty() ? at::kCPU : tensors[0].device(),
                       [&](c10d::Backend& backend) { return start(backend, options); });
  }
  static WorkPtr run_on_team(GroupMembership& membership, at::Device device,
                             const StartCollective& start);
  [[nodiscard]] Tensors parts_of(const at::Tensor& whole, const at::Tensor& part) const;
  void check_parts(const Tensors& parts, const at::Tensor& part) const;

  template <typename Task>
  WorkPtr submit(c10d::OpType type, bool async, Tensors results, Task task);

  c10::intrusive_ptr<Options> options_;
  mutable std::mutex communicator_mutex_;
  std::shared_ptr<Communicator> communicator_;  ///< Null after `shutdown`.
  std::weak_ptr<GroupMembership> membership_;
  BackendPtr on_device_;
  bool one_machine_;
  bool is_cut_off_;  ///< Its store is an UnsharedStore.
  std::atomic<std::uint64_t> submitted_ = 0;
  WorkQueue queue_;
};

}  // namespace convoy::train
