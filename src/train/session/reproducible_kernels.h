#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <cstdlib>

namespace convoy::train {

/// While it lives, torch's kernels give the same bits on every worker and in every run.
class ReproducibleKernels {
 public:
  /// CPU kernels round differently with the number of threads. Some of an accelerator's differ from
  /// run to run, unless `is_deterministic` is set.
  ReproducibleKernels(int threads, bool is_deterministic) : is_deterministic_(is_deterministic) {
    at::set_num_threads(threads);
    if (!is_deterministic) return;
    ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);
    // With "warn only", attention's backward pass would stay as it is.
    context_.setDeterministicAlgorithms(true, false);
    context_.setBenchmarkCuDNN(false);
    // Filling every new tensor with NaN costs time, and only shows bugs.
    context_.setDeterministicFillUninitializedMemory(was_deterministic_ && did_fill_);
  }
  ReproducibleKernels(const ReproducibleKernels&) = delete;
  ReproducibleKernels& operator=(const ReproducibleKernels&) = delete;

  ~ReproducibleKernels() {
    at::set_num_threads(threads_before_);
    if (!is_deterministic_) return;
    context_.setDeterministicAlgorithms(was_deterministic_, did_only_warn_);
    context_.setBenchmarkCuDNN(did_benchmark_);
    context_.setDeterministicFillUninitializedMemory(did_fill_);
  }

 private:
  at::Context& context_ = at::globalContext();
  bool is_deterministic_;
  int threads_before_ = at::get_num_threads();
  bool was_deterministic_ = context_.deterministicAlgorithms();
  bool did_only_warn_ = context_.deterministicAlgorithmsWarnOnly();
  bool did_benchmark_ = context_.benchmarkCuDNN();
  bool did_fill_ = context_.deterministicFillUninitializedMemory();
};

}  // namespace convoy::train
