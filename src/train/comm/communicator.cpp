#include "train/comm/communicator.h"

#include <algorithm>

#include "base/check.h"
#include "base/error.h"
#include "base/interrupt.h"
#include "base/system.h"
#include "train/comm/gather_text.h"
#include "train/compat/distributed.h"
#include "train/compat/tensors.h"

namespace convoy::train {
namespace {

using collective::Call;
using collective::DataType;
using collective::Operation;
using collective::ReduceOp;

int index_of(const auto& items, const auto& item) {
  return static_cast<int>(std::ranges::find(items, item) - items.begin());
}

std::byte* bytes_of(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

/// Returns the tensor itself if its memory holds its values in order, and else a copy that does.
at::Tensor packed(const at::Tensor& tensor) {
  if (tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg()) return tensor;
  return tensor.resolve_conj().resolve_neg().contiguous();
}

void unpack(const at::Tensor& data, const at::Tensor& tensor) {
  if (!data.is_same(tensor)) tensor.copy_(data);
}

/// Types that cannot be reduced travel as bytes, and a complex number as two reals.
Call call_on(Operation operation, const at::Tensor& tensor, ReduceOp op = ReduceOp::kSum) {
  const DataType type = data_type_of(tensor).value_or(DataType::kUInt8);
  if (tensor.scalar_type() == at::kBool && op == ReduceOp::kSum &&
      (operation == Operation::kAllReduce || operation == Operation::kReduceScatter)) {
    op = ReduceOp::kMax;  // As in torch, true + true is true.
  }
  return {.operation = operation,
          .type = type,
          .op = op,
          .count = tensor.nbytes() / collective::size_of(type)};
}

c10d::ReduceOp gloo_op(ReduceOp op) {
  if (op == ReduceOp::kProduct) return c10d::ReduceOp::PRODUCT;
  if (op == ReduceOp::kMin) return c10d::ReduceOp::MIN;
  if (op == ReduceOp::kMax) return c10d::ReduceOp::MAX;
  return c10d::ReduceOp::SUM;
}

/// A type that Gloo reduces and that loses nothing of `type`'s result.
at::ScalarType accumulator_for(at::ScalarType type) {
  if (type == at::kHalf || type == at::kBFloat16) return at::kFloat;
  if (type == at::kShort || type == at::kUInt16 || type == at::kUInt32) return at::kLong;
  return type == at::kBool ? at::kByte : type;
}

at::Tensor as_bytes(const at::Tensor& data) { return data.view(-1).view(at::kByte); }

}  // namespace

std::optional<DataType> data_type_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
    case at::kComplexFloat:
      return DataType::kFloat32;
    case at::kDouble:
    case at::kComplexDouble:
      return DataType::kFloat64;
    case at::kHalf:
      return DataType::kFloat16;
    case at::kBFloat16:
      return DataType::kBFloat16;
    case at::kChar:
      return DataType::kInt8;
    case at::kByte:
    case at::kBool:
      return DataType::kUInt8;
    case at::kShort:
      return DataType::kInt16;
    case at::kUInt16:
      return DataType::kUInt16;
    case at::kInt:
      return DataType::kInt32;
    case at::kUInt32:
      return DataType::kUInt32;
    case at::kLong:
      return DataType::kInt64;
    case at::kUInt64:
      return DataType::kUInt64;
    default:
      return std::nullopt;
  }
}

Communicator::Communicator(const StorePtr& store, int rank, int size,
                           std::chrono::milliseconds timeout)
    : rank_(rank), timeout_(timeout), connections_{store} {
  // A store may outlive its workers, as torchrun's does across restarts. Each rank counts its own
  // visits, so that no group reads the keys of an earlier one.
  const auto visit = store->add(concat("convoy/visits/", rank), 1);
  const std::string prefix = concat("convoy/", visit);
  const std::string here = machine_identity();
  store->set(concat(prefix, "/machine/", rank), concat(random_hex(24), ' ', here));

  std::vector<std::string> machines;
  std::string name;
  for (int other = 0; other < size; ++other) {
    const std::string key = concat(prefix, "/machine/", other);
    try {
      store->wait({key}, timeout);
    } catch (const c10::Error& error) {
      fail(ErrorKind::kTimeout, "rank ", other, " did not join the group within ",
           seconds_text(timeout), ": ", error.what_without_backtrace());
    }
    const std::string entry = store->get_to_str(key);
    const std::string machine = entry.substr(entry.find(' ') + 1);
    machine_of_.push_back(index_of(machines, machine));
    if (std::cmp_equal(machine_of_.back(), machines.size())) {
      machines.push_back(machine);
      leaders_.push_back(other);
    }
    if (machine != here) continue;
    if (neighbours_.empty()) name = "convoy-group-" + entry.substr(0, entry.find(' '));
    neighbours_.push_back(other);
  }

  connections_.everyone =
      make_gloo(store, prefix + "/everyone", rank, size, timeout, on_one_machine());
  if (!on_one_machine() && neighbours_[0] == rank) {
    connections_.leaders = make_gloo(store, prefix + "/leaders", machine_of_[rank],
                                     static_cast<int>(leaders_.size()), timeout, false);
  }
  local_.emplace(collective::GroupOptions{.name = name,
                                          .member = index_of(neighbours_, rank),
                                          .ranks = neighbours_,
                                          .timeout = timeout});
  barrier();  // Rank 0 may host the store, and must stay until all are done with it.
}

Communicator::Communicator(const protocol::Assignment& assignment,
                           std::chrono::milliseconds timeout)
    : rank_(assignment.rank), timeout_(timeout), assignment_(assignment) {
  for (const int workers : assignment.workers_by_node) {
    leaders_.push_back(size());
    machine_of_.resize(size() + workers, static_cast<int>(leaders_.size()) - 1);
  }
  CONVOY_CHECK(size() == assignment.size);
  for (int other = 0; other < size(); ++other) {
    if (machine_of_[other] == machine_of_[rank_]) neighbours_.push_back(other);
  }
  if (!on_one_machine()) torch_backend();
  local_.emplace(collective::GroupOptions{"convoy-team-" + assignment.name,
                                          index_of(neighbours_, rank_), neighbours_, timeout});
}

Communicator::~Communicator() {
  if (!assignment_ || !connections_.store) return;
  std::thread([connections = std::move(connections_)] {
    if (connections.on_device) connections.on_device->abort();
  }).detach();
}

c10d::Backend& Communicator::torch_backend(at::Device device) {
  if (!connections_.store) connections_ = connect_generation(*assignment_, timeout_);
  if (!device.is_cuda()) return *connections_.everyone;
  if (!connections_.on_device) {
    // NCCL's watchdog would end this process for a peer's death.
    ::setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", 1);
    connections_.on_device =
        c10::make_intrusive<c10d::ProcessGroup>(connections_.store, rank_, size());
    add_nccl(*connections_.on_device, timeout_);
  }
  return *connections_.on_device->getBackend(device.type());
}

void Communicator::set_timeout(std::chrono::milliseconds timeout) {
  timeout_ = timeout;
  local_->set_timeout(timeout);
  connections_.everyone->setTimeout(timeout);
  if (connections_.leaders) connections_.leaders->setTimeout(timeout);
}

void Communicator::abandon(const Error& error) {
  local_->abandon(error);
  abandoned_ = true;
}

void Communicator::run(const std::function<WorkPtr()>& start, at::Device device) {
  WorkPtr work;
  translate_network_errors([&] { work = start(); });
  if (device.is_cpu()) {
    await_completion(work, [this] {
      if (abandoned_) fail(ErrorKind::kPeerLost, "the group was closed during a collective");
    });
  }
  // On a device the host waits too, since no update may follow a reduction that has failed.
  const TimePoint deadline = Clock::now() + timeout_;
  for (bool is_over = device.is_cpu(); !is_over; std::this_thread::sleep_for(50us)) {
    if (Clock::now() > deadline)
      fail(ErrorKind::kTimeout, "a worker is later than ", seconds_text(timeout_));
    check_interrupt();
    translate_network_errors([&] { is_over = work->isCompleted(); });
  }
  translate_network_errors([&] { work->wait(); });
}

at::Tensor Communicator::gather_flat(at::Tensor own) {
  at::Tensor all = at::empty({own.numel() * size()}, own.options());
  c10d::Backend& backend = torch_backend(own.device());
  run([&] { return all_gather_flat(backend, all, own); }, own.device());
  return all;
}

std::vector<std::string> Communicator::gather(const std::string& text, std::size_t usual) {
  const auto gather_equal = [this](std::string& all, const std::string& own) {
    if (!on_one_machine()) {
      const at::Tensor bytes =
          at::from_blob(const_cast<char*>(own.data()), std::ssize(own), at::kByte);
      std::memcpy(all.data(), gather_flat(bytes.clone()).data_ptr(), all.size());
      return;
    }
    std::vector<std::byte*> outputs;
    for (std::size_t at = 0; at < all.size(); at += own.size())
      outputs.push_back(reinterpret_cast<std::byte*>(&all[at]));
    local_->all_gather(reinterpret_cast<const std::byte*>(own.data()), outputs, own.size(),
                       DataType::kUInt8);
  };
  return gather_text(text, size(), gather_equal, usual);
}

/// The other ranks of the machine wait for their leader, so they must hear of its failure.
void Communicator::as_leader(const std::function<void()>& action) {
  if (!connections_.leaders) return;
  try {
    action();
  } catch (const Error& error) {
    local_->abandon(error);
    throw;
  }
}

void Communicator::agree_across_machines(const Call& call) {
  local_->agree(call);
  as_leader([&] {
    at::Tensor mine = at::empty({sizeof call}, at::kByte);
    std::memcpy(mine.data_ptr(), &call, sizeof call);
    at::Tensor all =
        at::empty({static_cast<std::int64_t>(leaders_.size() * sizeof call)}, at::kByte);
    run([&] { return all_gather_flat(*connections_.leaders, all, mine); });
    const auto* calls = static_cast<const Call*>(all.data_ptr());
    for (std::size_t machine = 1; machine < leaders_.size(); ++machine) {
      if (calls[machine] != calls[0]) fail_mismatch(0, calls[0], leaders_[machine], calls[machine]);
    }
  });
  local_->barrier();
}

void Communicator::barrier() {
  if (on_one_machine()) return local_->barrier();
  agree_across_machines({.operation = Operation::kBarrier});
}

void Communicator::reduce_across_machines(const at::Tensor& data, ReduceOp op) {
  const at::Tensor real = data.is_complex() ? at::view_as_real(data) : data;
  at::Tensor total = real.to(accumulator_for(real.scalar_type()), false, assignment_.has_value());
  const Call call = call_on(Operation::kAllReduce, total);
  local_->all_reduce(bytes_of(total), call.count, call.type,
                     op == ReduceOp::kMean ? ReduceOp::kSum : op);
  as_leader([&] {
    // Gloo has no uint64. With the top bit flipped, signed order is unsigned order.
    const bool unsigned_64 = total.scalar_type() == at::kUInt64;
    const bool flip = unsigned_64 && (op == ReduceOp::kMin || op == ReduceOp::kMax);
    std::vector tensors{unsigned_64 ? total.view(at::kLong) : total};
    if (flip) tensors[0].bitwise_xor_(INT64_MIN);
    run([&] { return connections_.leaders->allreduce(tensors, {.reduceOp = gloo_op(op)}); });
    if (flip) tensors[0].bitwise_xor_(INT64_MIN);
    if (op == ReduceOp::kMean) total.div_(static_cast<std::int64_t>(machine_of_.size()));
  });
  local_->broadcast(bytes_of(total), call.count, call.type, 0);
  unpack(total, real);
}

void Communicator::all_reduce(const at::Tensor& tensor, ReduceOp op) {
  const Call call = call_on(Operation::kAllReduce, tensor, op);
  const at::Tensor data = packed(tensor);
  if (!on_one_machine()) {
    agree_across_machines(call);
    reduce_across_machines(data, call.op);
    return unpack(data, tensor);
  }
  // Only a bucket itself counts. A gradient may lie in one on some ranks and not on others.
  if (const auto known = shared_.find(identity_of(data));
      known != shared_.end() && !known->second.tensor.expired()) {
    if (const auto buffer = known->second.buffer.lock()) {
      local_->all_reduce(*buffer, known->second.copy, call.count, call.type, call.op);
      return unpack(data, tensor);
    }
  }
  local_->all_reduce(bytes_of(data), call.count, call.type, call.op);
  unpack(data, tensor);
}

void Communicator::broadcast(const at::Tensor& tensor, int root) {
  Call call = call_on(Operation::kBroadcast, tensor);
  call.root = root;
  const at::Tensor data = packed(tensor);
  const bool from_here = machine_of_[root] == machine_of_[rank_];
  if (!on_one_machine()) agree_across_machines(call);
  if (from_here) {
    local_->broadcast(bytes_of(data), call.count, call.type, index_of(neighbours_, root));
  }
  as_leader([&] {
    std::vector tensors{assignment_ ? as_bytes(data).clone() : as_bytes(data)};
    run([&] { return connections_.leaders->broadcast(tensors, {.rootRank = machine_of_[root]}); });
    if (assignment_) as_bytes(data).copy_(tensors[0]);
  });
  if (!from_here) local_->broadcast(bytes_of(data), call.count, call.type, 0);
  unpack(data, tensor);
}

void Communicator::all_gather(const std::vector<at::Tensor>& outputs, const at::Tensor& input) {
  const Call call = call_on(Operation::kAllGather, input);
  std::vector<at::Tensor> data;
  std::ranges::transform(outputs, std::back_inserter(data), packed);
  if (on_one_machine()) {
    std::vector<std::byte*> targets;
    std::ranges::transform(data, std::back_inserter(targets), bytes_of);
    local_->all_gather(bytes_of(packed(input)), targets, call.count, call.type);
  } else {
    agree_across_machines(call);
    const at::Tensor own = as_bytes(packed(input));
    const at::Tensor all = call.count == 0 ? own : gather_flat(assignment_ ? own.clone() : own);
    for (int rank = 0; rank < size() && call.count != 0; ++rank)
      as_bytes(data[rank]).copy_(all.view({size(), -1})[rank]);
  }
  for (std::size_t rank = 0; rank < data.size(); ++rank) unpack(data[rank], outputs[rank]);
}

void Communicator::reduce_scatter(const at::Tensor& output, const std::vector<at::Tensor>& inputs,
                                  ReduceOp op) {
  const Call call = call_on(Operation::kReduceScatter, output, op);
  std::vector<at::Tensor> data;
  data.reserve(inputs.size());
  for (const auto& input : inputs) data.push_back(packed(input).view(-1));
  if (!on_one_machine()) {
    agree_across_machines(call);
    const at::Tensor whole = at::stack(data);
    reduce_across_machines(whole, call.op);
    output.copy_(whole[rank_].view(output.sizes()));
    return;
  }
  std::vector<const std::byte*> sources;
  std::ranges::transform(data, std::back_inserter(sources), bytes_of);
  const at::Tensor target = packed(output);
  local_->reduce_scatter(sources, bytes_of(target), call.count, call.type, call.op);
  unpack(target, output);
}

std::vector<at::Tensor> Communicator::allocate(std::int64_t count, at::ScalarType type,
                                               std::uint8_t copies) {
  const std::size_t bytes = static_cast<std::size_t>(count) * c10::elementSize(type);
  const auto buffer = local_->allocate(bytes, copies);
  std::erase_if(shared_, [](const auto& known) { return known.second.tensor.expired(); });
  std::vector<at::Tensor> tensors;
  for (std::uint8_t copy = 0; copy < copies; ++copy) {
    tensors.push_back(
        at::from_blob(buffer->data(copy), {count}, [buffer](void*) {}, at::TensorOptions(type)));
    shared_.emplace(identity_of(tensors.back()),
                    Shared{WeakTensor(tensors.back().getIntrusivePtr()), buffer, copy});
  }
  return tensors;
}

}  // namespace convoy::train
