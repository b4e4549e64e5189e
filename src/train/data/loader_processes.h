#pragma once

#include <ATen/core/Tensor.h>

#include "base/fd.h"
#include "train/comm/sum_tree.h"
#include "train/data/data_plan.h"

namespace convoy::train {

/// Prefetches a worker's shards in forked processes, for the C++ front end. With n processes, each
/// loads every n-th shard, and runs ahead by as much as its pipe holds plus one shard.
class LoaderProcesses {
 public:
  using Load = std::function<std::vector<at::Tensor>(std::int64_t step, std::int64_t shard)>;

  LoaderProcesses(const DataPlan& plan, int count, Load load)
      : plan_(plan), count_(count), load_(std::move(load)) {}
  LoaderProcesses(const LoaderProcesses&) = delete;
  LoaderProcesses& operator=(const LoaderProcesses&) = delete;
  ~LoaderProcesses() { stop(); }

  /// Returns the shard's tensors. Restarts the processes if they were loading another shard next.
  std::vector<at::Tensor> take(std::int64_t step, std::int64_t shard, Span own);

 private:
  struct Cursor {
    std::int64_t step = -1;
    std::int64_t shard = 0;
    Span own;

    bool operator==(const Cursor&) const = default;
  };
  struct Child {
    pid_t pid;
    Fd pipe;
  };

  void advance(Cursor& cursor) const;
  void start();
  [[noreturn]] void produce(int index, const Fd& pipe) const;
  void stop();

  DataPlan plan_;
  int count_;
  Load load_;
  Cursor next_;
  std::size_t taken_ = 0;
  std::vector<Child> children_;
};

}  // namespace convoy::train
