#include "train/comm/backend.h"

#include <convoy/steps.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/error.h"
#include "base/warn_once.h"
#include "telemetry/progress.h"
#include "train/comm/group_membership.h"
#include "train/comm/process_group.h"
#include "train/comm/streams.h"

namespace convoy::train {
namespace {

using c10d::OpType;
using collective::ReduceOp;

constexpr Duration kDrainOnShutdown = 5s;

bool is_dense(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided;
}

bool is_unshared(const StorePtr& store) {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  const StorePtr inner = prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : store;
  return dynamic_cast<UnsharedStore*>(inner.get()) != nullptr;
}

/// Gloo checks some arguments only on its own thread. It refuses them with a c10::Error, whereas a
/// fault of the network is a std::runtime_error.
void rethrow_if_refused(c10d::Work& work) {
  try {
    if (work.isCompleted()) work.wait();
  } catch (const std::runtime_error&) {
    return;
  }
}

}  // namespace

std::optional<ReduceOp> supported(const c10d::ReduceOp& op, at::TensorList tensors) {
  for (const auto& tensor : tensors) {
    if (!is_dense(tensor) || !data_type_of(tensor)) return std::nullopt;
    if (op.op_ == c10d::ReduceOp::AVG && c10::isIntegralType(tensor.scalar_type(), true)) {
      fail_invalid("ReduceOp.AVG needs a floating-point tensor, not one of ",
                   tensor.dtype().name());
    }
    if (tensor.is_complex() && op.op_ != c10d::ReduceOp::SUM && op.op_ != c10d::ReduceOp::AVG) {
      fail_invalid("complex tensors can only be summed or averaged");
    }
  }
  switch (op.op_) {
    case c10d::ReduceOp::SUM:
      return ReduceOp::kSum;
    case c10d::ReduceOp::AVG:
      return ReduceOp::kMean;
    case c10d::ReduceOp::PRODUCT:
      return ReduceOp::kProduct;
    case c10d::ReduceOp::MIN:
      return ReduceOp::kMin;
    case c10d::ReduceOp::MAX:
      return ReduceOp::kMax;
    default:
      return std::nullopt;
  }
}

Backend::Backend(const StorePtr& store, int rank, int size, std::chrono::milliseconds timeout)
    : c10d::Backend(rank, size),
      options_(c10::make_intrusive<Options>("convoy", timeout)),
      communicator_(is_unshared(store)
                        ? nullptr
                        : std::make_shared<Communicator>(store, rank, size, timeout,
                                                         Communicator::Gloo::kAtOnce)),
      one_machine_(communicator_ && communicator_->on_one_machine()),
      is_cut_off_(!communicator_) {}

Backend::~Backend() { Backend::shutdown(); }

std::shared_ptr<Communicator> Backend::communicator() const {
  const GroupStatus status = group_status();
  if ((status == GroupStatus::kInSteps && !GroupMembership::current()->is_fixed()) ||
      status == GroupStatus::kOutdated) {
    warn_once(
        "only the collectives of the default group follow the team of job.steps. Once a worker is "
        "replaced, other groups, send and recv fail or leave workers out. Use job.all_reduce or "
        "the default group");
  }
  if (is_cut_off_) {
    fail(ErrorKind::kPeerLost, "lost a peer: rank ", rank_, " replaces a lost trainer, and cannot ",
         "repeat its collectives. So all have to restart");
  }
  const std::scoped_lock lock(communicator_mutex_);
  if (!communicator_) fail_invalid("rank ", rank_, " used a process group after destroying it");
  return communicator_;
}

c10d::Backend& Backend::for_messages(const Tensors& tensors) const {
  c10d::Backend& on_host = gloo();  // It also warns that messages do not follow a team.
  if (tensors.empty() || tensors[0].is_cpu()) return on_host;
  if (!on_device_)
    fail_invalid("Gloo cannot send or receive a tensor on ", tensors[0].device().str(),
                 ". Copy it to the CPU");
  return *on_device_;
}

std::shared_ptr<GroupMembership> Backend::followed() const {
  const std::shared_ptr<GroupMembership> membership = membership_.lock();
  return membership && membership->leads_default_group() ? membership : nullptr;
}

int Backend::rank() const {
  const std::shared_ptr<GroupMembership> membership = followed();
  return membership ? membership->assignment().rank : rank_;
}

int Backend::size() const {
  const std::shared_ptr<GroupMembership> membership = followed();
  return membership ? membership->assignment().size : size_;
}

WorkPtr Backend::run_on_team(GroupMembership& membership, at::Device device,
                             const StartCollective& start) {
  // This wait comes first, so that the launcher can tell a device that hangs from its peers.
  if (!device.is_cpu()) wait_for_event(record_event(device), membership.timeout());
  WorkPtr work;
  membership.run_collective([&](Communicator& team) {
    if (!team.connect(device, Channel::kGeneral).is_cpu()) {
      work = team.run_on_device(start);
      return;
    }
    work = start(team.gloo());  // An error in the arguments is no loss of a peer.
    try {
      team.run([&] { return work; });
    } catch (const Error&) {
      rethrow_if_refused(*work);
      throw;
    }
  });
  return work;
}

template <typename Task>
WorkPtr Backend::submit(OpType type, bool async, Tensors results, Task task) {
  ++submitted_;
  ++telemetry::own_progress().collectives;
  if (const auto membership = type == OpType::UNKNOWN ? nullptr : followed()) {
    return queue_.submit(type, false, results, [=] {
      Tensors before;
      for (const at::Tensor& result : results) before.push_back(result.clone());
      try {
        membership->run_collective(task);
      } catch (const TeamChanged&) {
        for (std::size_t i = 0; i < results.size(); ++i) results[i].copy_(before[i]);
        throw;
      }
    });
  }
  return queue_.submit(
      type, async, std::move(results),
      [communicator = communicator(), task = std::move(task)] { task(*communicator); });
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  options_->timeout = timeout;
  submit(OpType::UNKNOWN, false, {},
         [timeout](Communicator& communicator) { communicator.set_timeout(timeout); });
}

void Backend::abort() {
  const std::scoped_lock lock(communicator_mutex_);
  if (!communicator_) return;
  communicator_->abandon(
      {ErrorKind::kPeerLost, concat("lost a peer: rank ", rank_, " closed the group")});
}

void Backend::shutdown() {
  if (!queue_.drain(kDrainOnShutdown)) Backend::abort();
  const std::scoped_lock lock(communicator_mutex_);
  communicator_.reset();
}

Backend::Tensors Backend::allocate_shared(std::int64_t count, at::ScalarType type,
                                          std::uint8_t copies) {
  const auto tensors = std::make_shared<Tensors>();
  submit(OpType::UNKNOWN, false, {}, [=](Communicator& communicator) {
    const c10::InferenceMode ordinary_tensors(false);
    *tensors = communicator.allocate(count, type, copies);
  })->wait();
  return *tensors;
}

void Backend::check_parts(const Tensors& parts, const at::Tensor& part) const {
  if (std::cmp_not_equal(parts.size(), size())) {
    fail_invalid("a collective of ", size(), " ranks got a list of ", parts.size(), " tensors");
  }
  for (const auto& other : parts) {
    if (!is_dense(part) || !is_dense(other) || other.dtype() != part.dtype() ||
        other.numel() != part.numel()) {
      fail_invalid("each rank's part must be a dense CPU tensor of ", part.numel(), ' ',
                   part.dtype().name(), ", but one has ", other.numel(), ' ', other.dtype().name());
    }
  }
}

Backend::Tensors Backend::parts_of(const at::Tensor& whole, const at::Tensor& part) const {
  if (whole.numel() != part.numel() * size() || !whole.is_contiguous()) {
    fail_invalid("the whole must be contiguous and hold ", size(), " parts of ", part.numel(),
                 " elements, but it has ", whole.numel(),
                 whole.is_contiguous() ? "" : " and is not contiguous");
  }
  Tensors parts = whole.detach().view({size(), part.numel()}).unbind();
  check_parts(parts, part);
  return parts;
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return submit(OpType::BARRIER, options.asyncOp, {},
                [](Communicator& communicator) { communicator.barrier(); });
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  if (tensors.size() != 1 || !is_dense(tensors[0]))
    return by_torch(tensors, options, [&](auto& backend, const auto& chosen) {
      return backend.broadcast(tensors, chosen);
    });
  if (options.rootRank < 0 || options.rootRank >= size()) {
    fail_invalid("cannot broadcast from rank ", options.rootRank, " of ", size());
  }
  return submit(OpType::BROADCAST, options.asyncOp, tensors,
                [tensor = tensors[0], root = static_cast<int>(options.rootRank)](
                    Communicator& communicator) { communicator.broadcast(tensor, root); });
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const auto op = supported(options.reduceOp, tensors);
  if (!op || tensors.size() != 1)
    return by_torch(tensors, options, [&](auto& backend, const auto& chosen) {
      return backend.allreduce(tensors, chosen);
    });
  return submit(OpType::ALLREDUCE, options.asyncOp, tensors,
                [tensor = tensors[0], op = *op](Communicator& communicator) {
                  communicator.all_reduce(tensor, op);
                });
}

bool Backend::all_reduce_now(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  const auto own_op = followed() ? std::nullopt : supported(op, tensor);
  ++telemetry::own_progress().collectives;
  if (!own_op || !queue_.run_if_idle([&] { communicator()->all_reduce(tensor, *own_op); }))
    return false;
  ++submitted_;
  return true;
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& options) {
  const auto op = supported(options.reduceOp, tensors);
  if (!op)
    return by_torch(tensors, options, [&](auto& backend, const auto& chosen) {
      return backend.allreduce_coalesced(tensors, chosen);
    });
  return submit(OpType::ALLREDUCE_COALESCED, options.asyncOp, tensors,
                [tensors, op = *op](Communicator& communicator) {
                  for (const auto& tensor : tensors) communicator.all_reduce(tensor, op);
                });
}

WorkPtr Backend::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& options) {
  if (inputs.size() != 1 || outputs.size() != 1 || !inputs[0].is_cpu())
    return by_torch(inputs, options, [&](auto& backend, const auto& chosen) {
      return backend.allgather(outputs, inputs, chosen);
    });
  check_parts(outputs[0], inputs[0]);
  return submit(OpType::ALLGATHER, options.asyncOp, outputs[0],
                [parts = outputs[0], input = inputs[0]](Communicator& communicator) {
                  communicator.all_gather(parts, input);
                });
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  if (!input.is_cpu()) {
    return by_torch(input, options, [&](auto& backend, const auto& chosen) {
      return all_gather_flat(backend, output, input, chosen);
    });
  }
  Tensors outputs{output};
  Tensors inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  if (!std::ranges::all_of(inputs, &at::Tensor::is_cpu)) {
    return by_torch(inputs, options, [&](auto& backend, const auto& chosen) {
      if (backend.getBackendName() != "gloo")
        return backend.allgather_into_tensor_coalesced(outputs, inputs, chosen);
      // Gloo's coalesced form would take a device's pointers for the host's.
      WorkPtr work;
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        if (work) work->wait();
        work = all_gather_flat(backend, outputs.at(i), inputs[i], chosen);
      }
      return work;
    });
  }
  std::vector<Tensors> parts;
  parts.reserve(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i)
    parts.push_back(parts_of(outputs.at(i), inputs[i]));
  return submit(OpType::_ALLGATHER_BASE, options.asyncOp, outputs,
                [parts, inputs](Communicator& communicator) {
                  for (std::size_t i = 0; i < inputs.size(); ++i)
                    communicator.all_gather(parts[i], inputs[i]);
                });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                const c10d::ReduceScatterOptions& options) {
  const auto op = supported(options.reduceOp, outputs);
  const auto like_output = [&](const at::Tensor& part) {
    return part.numel() == outputs[0].numel();
  };
  if (!op || outputs.size() != 1 || inputs.size() != 1 ||
      !std::ranges::all_of(inputs[0], like_output)) {
    return by_torch(outputs, options, [&](auto& backend, const auto& chosen) {
      return backend.reduce_scatter(outputs, inputs, chosen);
    });
  }
  check_parts(inputs[0], outputs[0]);
  return submit(OpType::REDUCE_SCATTER, options.asyncOp, outputs,
                [output = outputs[0], parts = inputs[0], op = *op](Communicator& communicator) {
                  communicator.reduce_scatter(output, parts, op);
                });
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  if (!input.is_cpu()) {
    return by_torch(input, options, [&](auto& backend, const auto& chosen) {
      return reduce_scatter_flat(backend, output, input, chosen);
    });
  }
  Tensors outputs{output};
  Tensors inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  const auto op = supported(options.reduceOp, outputs);
  if (!op)
    return by_torch(inputs, options, [&](auto& backend, const auto& chosen) {
      return backend.reduce_scatter_tensor_coalesced(outputs, inputs, chosen);
    });
  std::vector<Tensors> parts;
  parts.reserve(outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    parts.push_back(parts_of(inputs.at(i).contiguous(), outputs[i]));
  }
  return submit(OpType::_REDUCE_SCATTER_BASE, options.asyncOp, outputs,
                [parts, outputs, op = *op](Communicator& communicator) {
                  for (std::size_t i = 0; i < outputs.size(); ++i) {
                    communicator.reduce_scatter(outputs[i], parts[i], op);
                  }
                });
}

}  // namespace convoy::train
