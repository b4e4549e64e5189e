#include "train/reduce/step_buffers.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>

#include <cstring>

#include "base/error.h"
#include "train/compat/tensors.h"

namespace convoy::train {
namespace {

constexpr std::int64_t kAlignBytes = 16;

/// A comparison on an accelerator would make the host wait.
bool is_known_to_be_same(const at::Tensor& a, const at::Tensor& b) {
  if (!a.is_cpu() || !b.is_cpu()) return false;
  const at::Tensor first = a.contiguous();
  const at::Tensor second = b.contiguous();
  return a.nbytes() == 0 ||
         std::memcmp(first.const_data_ptr(), second.const_data_ptr(), a.nbytes()) == 0;
}

bool can_be_copied_into(const at::Tensor& buffer) {
  return buffer.layout() == at::kStrided && !buffer.is_nested() && !buffer.is_quantized() &&
         !is_dispatched_in_python(buffer) &&
         at::has_internal_overlap(buffer) != at::MemOverlap::Yes;
}

}  // namespace

void StepBuffers::begin_step(const Tensors& buffers) {
  const at::NoGradGuard no_grad;
  start_.clear();
  constant_versions_.clear();
  for (const at::Tensor& buffer : buffers) {
    if (!can_be_copied_into(buffer)) constant_versions_[start_.size()] = version_of(buffer);
    start_.push_back(can_be_copied_into(buffer) ? buffer.clone() : buffer);
  }
  changed_.assign(buffers.size(), '0');
  new_values_.assign(buffers.size(), {});
  messages_.clear();
  has_kept_ = false;
}

void StepBuffers::after_shard(const Tensors& buffers, bool may_win) {
  const bool is_first = may_win && !std::exchange(has_kept_, true);
  const auto is_alike = [](const at::Tensor& a, const at::Tensor& b) {
    return a.is_nested() || b.is_nested() || (a.sizes() == b.sizes() && a.dtype() == b.dtype());
  };
  if (!std::ranges::equal(buffers, start_, is_alike)) {
    fail_invalid(
        "job.steps: a module's buffer changed its shape or type in a step. Run one forward pass "
        "before the loop");
  }
  for (const auto& [i, version] : constant_versions_) {
    if (buffers[i].is_same(start_[i]) && version_of(buffers[i]) == version) continue;
    fail_invalid(
        "job.steps: a shard has changed a buffer that is sparse, expanded, quantized, nested or a "
        "wrapper of other tensors. Change it after the commit, or make it a dense tensor with "
        "memory of its own");
  }
  const at::NoGradGuard no_grad;
  std::string changed(buffers.size(), '0');
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (!constant_versions_.contains(i) && !is_known_to_be_same(buffers[i], start_[i]))
      changed[i] = '1';
  }
  if (is_first) {
    changed_ = changed;
    make_room();
  }
  for (std::size_t i = 0; i < start_.size(); ++i) {
    if (changed[i] == '0') continue;
    if (is_first) new_values_[i].copy_(buffers[i]);
    buffers[i].copy_(start_[i]);
  }
}

void StepBuffers::make_room() {
  const auto room_for = [this](std::size_t i) {
    const auto bytes = static_cast<std::int64_t>(start_[i].nbytes());
    return (bytes + kAlignBytes - 1) / kAlignBytes * kAlignBytes;
  };
  std::map<std::string, std::vector<std::size_t>> by_device;
  for (std::size_t i = 0; i < start_.size(); ++i) {
    if (changed_.at(i) == '1') by_device[start_[i].device().str()].push_back(i);
  }
  for (const auto& [device, members] : by_device) {
    std::int64_t offset = 0;
    for (const std::size_t i : members) offset += room_for(i);
    messages_.push_back(at::empty({offset}, start_[members[0]].options().dtype(at::kByte)));
    for (const std::size_t i : members) {
      offset -= room_for(i);
      new_values_[i] = messages_.back()
                           .narrow(0, offset, static_cast<std::int64_t>(start_[i].nbytes()))
                           .view(start_[i].scalar_type())
                           .view(start_[i].sizes());
    }
  }
}

void StepBuffers::share(Communicator& ranks, int root, const std::string& changed) {
  if (ranks.rank() != root) {
    changed_ = changed;
    messages_.clear();
    make_room();
  }
  for (const at::Tensor& message : messages_) {
    if (ranks.size() == 1 || message.numel() == 0) continue;
    Tensors sent{message.to(ranks.route(message.device()))};
    if (sent[0].is_cpu()) {
      ranks.broadcast(sent[0], root);
      message.copy_(sent[0]);
    } else {
      ranks.start([&](auto& backend) { return backend.broadcast(sent, {.rootRank = root}); },
                  ranks.connect(message.device(), Channel::kGradients), Channel::kGradients);
    }
  }
}

void StepBuffers::apply(const Tensors& buffers) const {
  const at::NoGradGuard no_grad;
  for (std::size_t i = 0; i < start_.size(); ++i) {
    if (changed_[i] == '1') buffers.at(i).copy_(new_values_[i]);
  }
}

}  // namespace convoy::train
