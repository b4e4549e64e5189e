#include "train/reduce/step_buffers.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>

#include "base/error.h"

namespace convoy::train {
namespace {

std::string_view packed_bytes(const at::Tensor& tensor, at::Tensor& holder) {
  holder = tensor.cpu().contiguous();
  return {static_cast<const char*>(holder.const_data_ptr()), holder.nbytes()};
}

}  // namespace

void StepBuffers::begin_step(const Tensors& buffers) {
  const at::NoGradGuard no_grad;
  start_.clear();
  for (const at::Tensor& buffer : buffers) start_.push_back(buffer.clone());
  changed_.assign(buffers.size(), '0');
  new_values_.clear();
}

void StepBuffers::after_shard(const Tensors& buffers, bool is_first) {
  const auto is_alike = [](const at::Tensor& a, const at::Tensor& b) {
    return a.sizes() == b.sizes() && a.dtype() == b.dtype();
  };
  if (!std::ranges::equal(buffers, start_, is_alike)) {
    fail_invalid(
        "job.steps: a module's buffer changed its shape or type in a step. Run one forward pass "
        "before the loop");
  }
  for (std::size_t i = 0; is_first && i < buffers.size(); ++i) {
    at::Tensor now;
    at::Tensor before;
    const std::string_view bytes = packed_bytes(buffers[i], now);
    if (bytes == packed_bytes(start_[i], before)) continue;
    changed_[i] = '1';
    new_values_ += bytes;
  }
  const at::NoGradGuard no_grad;
  for (std::size_t i = 0; i < start_.size(); ++i) buffers.at(i).copy_(start_[i]);
}

void StepBuffers::share(Communicator& ranks, const std::string& changed) {
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < start_.size(); ++i)
    bytes += changed.at(i) == '1' ? start_[i].nbytes() : 0;
  if (ranks.rank() != 0) {
    changed_ = changed;
    new_values_.resize(bytes);
  }
  if (bytes > 0)
    ranks.broadcast(at::from_blob(new_values_.data(), static_cast<std::int64_t>(bytes), at::kByte),
                    0);
}

void StepBuffers::apply(const Tensors& buffers) const {
  const at::NoGradGuard no_grad;
  const char* next = new_values_.data();
  for (std::size_t i = 0; i < start_.size(); ++i) {
    if (changed_[i] != '1') continue;
    const at::Tensor value = at::empty(start_[i].sizes(), start_[i].scalar_type());
    std::memcpy(value.data_ptr(), next, value.nbytes());
    next += value.nbytes();
    buffers.at(i).copy_(value);
  }
}

}  // namespace convoy::train
