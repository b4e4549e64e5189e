// Gloo cannot be woken from a wait on a peer that has stopped. So it gets tensors of its own, the
// waiting is done here, and a group that is given up is left to a thread.

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <future>
#include <thread>

#include "base/error.h"
#include "base/interrupt.h"
#include "train/comm/gather_text.h"
#include "train/comm/join.h"
#include "train/comm/link.h"
#include "train/comm/process_group.h"
#include "train/comm/work_queue.h"

namespace convoy::train {
namespace {

/// Once all ranks have come, connecting takes no longer than this.
constexpr std::chrono::milliseconds kTimeToConnect = 30s;

struct Engines {
  StorePtr store;
  BackendPtr gloo;
  GroupPtr on_device;  ///< Null unless that is CUDA's.
};

Engines connect_engines(const Assignment& place, StorePtr store, at::Device device,
                        Duration timeout) {
  const auto limit = std::chrono::duration_cast<std::chrono::milliseconds>(timeout);
  if (!store)
    store = open_tcp_store({place.store_host, place.store_port}, place.rank, place.rank == 0, limit,
                           kTimeToConnect);
  // A peer may be long in its own code. Unlike Gloo's wait for it, this one can be given up.
  const TimePoint deadline = Clock::now() + timeout;
  for (std::int64_t come = store->add("come", 1); come < place.size; come = store->add("come", 0)) {
    if (Clock::now() > deadline)
      fail(ErrorKind::kTimeout, "only ", come, " of ", place.size, " workers came within ",
           seconds_text(timeout));
    check_interrupt();
    std::this_thread::sleep_for(std::min<Duration>(200us * place.size, 50ms));
  }
  Engines engines{store, make_gloo(store, "gloo", place.rank, place.size, kTimeToConnect,
                                   place.workers_by_node.size() == 1, place.host)};
  engines.gloo->setTimeout(limit);
  if (device.is_cuda()) {
    engines.on_device = c10::make_intrusive<c10d::ProcessGroup>(store, place.rank, place.size);
    add_nccl(*engines.on_device, limit);
  }
  return engines;
}

template <typename Action>
auto as_lost_peer(const Action& action) {
  try {
    return action();
  } catch (const Error&) {
    throw;
  } catch (const c10::Error& error) {
    fail(ErrorKind::kPeerLost, "lost a peer: ", error.what_without_backtrace());
  } catch (const std::runtime_error& error) {
    fail(ErrorKind::kPeerLost, "lost a peer: ", error.what());
  }
}

class NetworkLink : public Link {
 public:
  NetworkLink(const Assignment& place, const StorePtr& store, at::Device device, Duration timeout)
      : rank_(place.rank), size_(place.size), timeout_(timeout) {
    // NCCL's watchdog would end this process for a peer's death.
    if (device.is_cuda()) ::setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", 1);
    const auto is_wanted = std::make_shared<bool>();
    std::packaged_task<Engines()> task([=, wanted = std::weak_ptr(is_wanted)] {
      const InterruptScope scope([&] {
        if (wanted.expired()) fail(ErrorKind::kPeerLost, "the team was given up");
      });
      return connect_engines(place, store, device, timeout);
    });
    std::future<Engines> connected = task.get_future();
    std::thread(std::move(task)).detach();
    while (connected.wait_for(kWaitSlice) != std::future_status::ready) check_interrupt();
    engines_ = as_lost_peer([&] { return connected.get(); });
  }

  ~NetworkLink() override {
    std::thread([engines = std::move(engines_)] {
      if (engines.on_device) engines.on_device->abort();
    }).detach();
  }

  std::vector<std::string> gather(const std::string& text, std::size_t usual) override {
    return gather_text(
        text, size_,
        [this](std::string& all, const std::string& own) {
          const at::Tensor gathered = all_gather(
              at::from_blob(const_cast<char*>(own.data()), std::ssize(own), at::kByte).clone());
          std::memcpy(all.data(), gathered.data_ptr(), all.size());
        },
        usual);
  }

  void broadcast(std::byte* data, std::size_t bytes, int root) override {
    const at::Tensor own = at::from_blob(data, static_cast<std::int64_t>(bytes), at::kByte);
    std::vector tensors{own.clone()};
    run([&] { return engines_.gloo->broadcast(tensors, {.rootRank = root}); }, at::kCPU);
    own.copy_(tensors[0]);
  }

  void all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) override {
    // Gloo aborts the process where sizes differ.
    const std::vector<std::string> calls =
        gather(concat(tensor.numel(), ' ', c10::toString(tensor.scalar_type())), 56);
    if (std::ranges::count(calls, calls[0]) != size_)
      fail(ErrorKind::kMismatch,
           "the ranks gave all_reduce different tensors: ", join(calls, ", "));
    std::vector tensors{
        tensor.to(at::kCPU, tensor.scalar_type(), false, true, at::MemoryFormat::Contiguous)};
    const bool is_mean = op == c10d::ReduceOp::AVG;
    run(
        [&] {
          return engines_.gloo->allreduce(
              tensors, {.reduceOp = is_mean ? c10d::ReduceOp(c10d::ReduceOp::SUM) : op});
        },
        at::kCPU);
    tensor.copy_(is_mean ? tensors[0] / size_ : tensors[0]);
  }

  std::unique_ptr<SumBuffers> make_buffers(std::int64_t count, const at::TensorOptions& options,
                                           int slots) override {
    return std::make_unique<Buffers>(*this, count, options, slots);
  }

 private:
  /// Each worker gets one stretch of every span, sums it along the tree, and hands out the total.
  class Buffers : public SumBuffers {
   public:
    Buffers(NetworkLink& link, std::int64_t count, const at::TensorOptions& options, int depth)
        : link_(link) {
      const std::int64_t stretch = (count + link.size_ - 1) / link.size_;
      for (int slot = 0; slot < depth; ++slot)
        slots.push_back(at::zeros({stretch * link.size_}, options));
    }

    void sum(const std::vector<SumMove>& moves) override {
      if (link_.size_ == 1) return;
      const bool by_nccl = slots[0].is_cuda() && link_.engines_.on_device;
      const at::Device via = by_nccl ? slots[0].device() : at::Device(at::kCPU);
      const std::int64_t stretch = slots[0].numel() / link_.size_;
      const auto bytes = static_cast<std::int64_t>(stretch * slots[0].element_size());
      std::vector<std::int64_t> arriving(link_.size_, 0);
      std::vector<at::Tensor> own{slots[0].view({link_.size_, stretch}).narrow(1, 0, 0)};
      for (const SumMove& move : moves) {
        arriving[move.rank] += bytes;
        if (move.rank == link_.rank_) own.push_back(slots[move.slot].view({link_.size_, stretch}));
      }
      std::vector<std::int64_t> leaving(link_.size_, arriving[link_.rank_]);
      const at::Tensor packed = at::cat(own, 1).to(via).view(-1);
      at::Tensor sent = packed.numel() > 0 ? packed.view(at::kByte)
                                           : at::empty({0}, packed.options().dtype(at::kByte));
      const at::Tensor spans = at::empty({std::ssize(moves), stretch}, packed.options());
      at::Tensor received = spans.view(-1).view(at::kByte);
      link_.run(
          [&] { return link_.engine_for(via).alltoall_base(received, sent, arriving, leaving); },
          via);

      std::vector<at::Tensor> stack;
      for (const SumMove& move : moves) {
        stack.push_back(spans[&move - moves.data()]);
        for (int done = 0; done < move.additions; ++done, stack.pop_back())
          stack[stack.size() - 2].add_(stack.back());
      }
      slots[0].copy_(link_.all_gather(stack[0].view(at::kByte)).view(slots[0].scalar_type()));
    }

   private:
    NetworkLink& link_;
  };

  [[nodiscard]] c10d::Backend& engine_for(at::Device device) const {
    return device.is_cpu() ? *engines_.gloo : *engines_.on_device->getBackend(device.type());
  }

  at::Tensor all_gather(at::Tensor own) {
    at::Tensor all = at::empty({own.numel() * size_}, own.options());
    run([&] { return engine_for(own.device())._allgather_base(all, own); }, own.device());
    return all;
  }

  /// On a device, the host too waits for the end: no update may follow a reduction that failed.
  void run(const std::function<WorkPtr()>& start, at::Device device) const {
    const WorkPtr work = as_lost_peer(start);
    const TimePoint deadline = Clock::now() + timeout_;
    if (device.is_cpu()) await_completion(work, nullptr);
    while (!as_lost_peer([&] { return work->isCompleted(); })) {
      if (Clock::now() > deadline)
        fail(ErrorKind::kTimeout, "a worker is later than ", seconds_text(timeout_));
      check_interrupt();
      std::this_thread::sleep_for(50us);
    }
    as_lost_peer([&] { return work->wait(); });
  }

  int rank_;
  int size_;
  Duration timeout_;
  Engines engines_;
};

}  // namespace

std::unique_ptr<Link> link_by_network(const Assignment& place, const StorePtr& store,
                                      at::Device device, Duration timeout) {
  return std::make_unique<NetworkLink>(place, store, device, timeout);
}

}  // namespace convoy::train
