// The device's c10d backend. It behaves like NCCL, and moves its bytes by Gloo.

#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "accelerator/simulator.h"

namespace simulator {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Gloo = c10d::ProcessGroupGloo;

std::atomic<bool> loses_next_collective = false;

/// What the queued tasks share with their backend.
struct Connection {
  std::mutex mutex;
  c10::intrusive_ptr<Gloo> gloo;
  std::atomic<bool> is_aborted = false;
  std::atomic<std::uint64_t> tasks_to_last_start = 0;
};

class StreamWork : public c10d::Work {
 public:
  StreamWork(Position end, std::shared_ptr<Connection> connection)
      : end_(end), connection_(std::move(connection)) {}

  bool isCompleted() override { return poll_from_host(end_); }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    TORCH_CHECK_WITH(DistBackendError, !connection_->is_aborted, "the communicator was aborted");
    make_stream_wait(current_stream(), end_);
    return true;
  }

 private:
  Position end_;
  std::shared_ptr<Connection> connection_;
};

bool has_succeeded(const WorkPtr& work) {
  try {
    return work && work->isCompleted() && work->wait();
  } catch (const std::runtime_error&) {
    return false;
  }
}

class SimulatedBackend : public c10d::Backend {
 public:
  SimulatedBackend(c10::intrusive_ptr<c10d::Store> store, int rank, int size)
      : Backend(rank, size), store_(std::move(store)) {}
  ~SimulatedBackend() override { SimulatedBackend::abort(); }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "simccl"; }

  /// Blocks until all ranks have called it. The first collective does so too.
  void eagerConnectSingleDevice(at::Device /*device*/) override {
    TORCH_CHECK_WITH(DistBackendError, !connection_->is_aborted, "the communicator was aborted");
    if (connection_->gloo) return;
    const auto options = Gloo::Options::create(std::chrono::minutes(5));
    options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
    connection_->gloo = c10::make_intrusive<Gloo>(store_, rank_, size_, options);
    // A peer may wait for a collective that this rank has queued, while this host does other
    // things.
    std::thread([connection = connection_, stream = stream_] {
      for (std::uint64_t seen = 0; !connection->is_aborted;) {
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
        if (std::exchange(seen, connection->tasks_to_last_start) == seen) advance({stream, seen});
      }
    }).detach();
  }

  void abort() override {
    const std::scoped_lock lock(connection_->mutex);
    connection_->is_aborted = true;
    // Gloo's destructor waits for its operations.
    if (connection_->gloo) std::thread([gloo = std::move(connection_->gloo)] {}).detach();
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return launch(options, tensors, tensors, [op = options.reduceOp](Gloo& gloo, Tensors& copies) {
      return gloo.allreduce(copies, {.reduceOp = op});
    });
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return launch(options, tensors, tensors,
                  [root = options.rootRank](Gloo& gloo, Tensors& copies) {
                    return gloo.broadcast(copies, {.rootRank = root});
                  });
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    Tensors all = outputs.at(0);
    all.push_back(inputs.at(0));
    return launch(options, outputs[0], all, [](Gloo& gloo, Tensors& copies) {
      std::vector<Tensors> parts{{copies.begin(), copies.end() - 1}};
      Tensors own{copies.back()};
      return gloo.allgather(parts, own, {});
    });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return launch(options, {output}, {output, input}, [](Gloo& gloo, Tensors& copies) {
      return static_cast<Backend&>(gloo)._allgather_base(copies[0], copies[1]);
    });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return launch(options, {output}, {output, input},
                  [op = options.reduceOp, rank = rank_](Gloo& gloo, Tensors& copies) {
                    Tensors whole{copies[1]};
                    copies[0] = whole[0].view({gloo.getSize(), -1})[rank].view(copies[0].sizes());
                    return gloo.allreduce(whole, {.reduceOp = op});
                  });
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& arriving,
                        std::vector<std::int64_t>& leaving,
                        const c10d::AllToAllOptions& options) override {
    return launch(options, {output}, {output, input}, [=](Gloo& gloo, Tensors& copies) mutable {
      return static_cast<Backend&>(gloo).alltoall_base(copies[0], copies[1], arriving, leaving);
    });
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    WorkPtr work = launch(options, {}, {}, [](Gloo& gloo, Tensors&) { return gloo.barrier({}); });
    wait_from_host(end_of(stream_));
    return work;
  }

 private:
  /// `tensors` begins with the `outputs`. Gloo gets copies of them, so that it can be left behind.
  WorkPtr launch(const auto& options, const Tensors& outputs, const Tensors& tensors,
                 const std::function<WorkPtr(Gloo&, Tensors&)>& start) {
    Tensors aliases;
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK_VALUE(tensor.is_privateuseone() && tensor.is_non_overlapping_and_dense(),
                        "simccl takes only dense tensors of its device");
      aliases.push_back(behind(tensor));
    }
    eagerConnectSingleDevice(at::Device(kType));
    ++counters().collectives;
    const auto running = std::make_shared<std::pair<Tensors, WorkPtr>>();
    make_stream_wait(stream_, end_of(current_stream()));
    enqueue(stream_, [=, is_lost = loses_next_collective.exchange(false),
                      connection = connection_]() mutable {
      for (const at::Tensor& alias : aliases) running->first.push_back(alias.clone());
      const std::scoped_lock lock(connection->mutex);
      if (connection->gloo && !is_lost) running->second = start(*connection->gloo, running->first);
      return true;
    });
    connection_->tasks_to_last_start = end_of(stream_).tasks;
    enqueue(stream_, [=, count = outputs.size(), connection = connection_] {
      if (!connection->is_aborted && !has_succeeded(running->second)) return false;
      for (std::size_t i = 0; i < count; ++i)
        connection->is_aborted ? aliases[i].fill_(77) : aliases[i].copy_(running->first[i]);
      return true;
    });
    const auto work = c10::make_intrusive<StreamWork>(end_of(stream_), connection_);
    if (options.asyncOp) return work;
    work->wait(kNoTimeout);
    return {};  // As NCCL does for a synchronous call.
  }

  c10::intrusive_ptr<c10d::Store> store_;
  c10::StreamId stream_ = new_stream();
  std::shared_ptr<Connection> connection_ = std::make_shared<Connection>();
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(c10::intrusive_ptr<c10d::Store> store, int rank,
                                               int size) {
  return c10::make_intrusive<SimulatedBackend>(std::move(store), rank, size);
}

void lose_next_collective() { loses_next_collective = true; }

}  // namespace simulator
