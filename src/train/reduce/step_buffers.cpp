#include "train/reduce/step_buffers.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <cstring>
#include <map>

#include "base/error.h"
#include "train/compat/tensors.h"

namespace convoy::train {
namespace {

constexpr std::int64_t kAlignBytes = 16;

using enum BufferChange;

bool has_other_memory(BufferChange change) {
  return change == kGivenOtherMemory || change == kReplaced;
}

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

bool overlaps(const at::Tensor& buffer, const at::Tensor& other) {
  if (!other.has_storage() || !buffer.is_alias_of(other)) return false;
  const at::MemOverlapStatus status = at::get_overlap_status(buffer, other);
  return status == at::MemOverlapStatus::Full || status == at::MemOverlapStatus::Partial;
}

bool lies_at(const at::Tensor& buffer, const at::Tensor& memory) {
  return can_be_copied_into(buffer) && buffer.is_alias_of(memory) &&
         buffer.storage_offset() == memory.storage_offset() && buffer.strides() == memory.strides();
}

}  // namespace

void StepBuffers::begin_step(const Tensors& buffers) {
  const at::NoGradGuard no_grad;
  start_.clear();
  origins_.clear();
  for (const at::Tensor& buffer : buffers) {
    if (can_be_copied_into(buffer)) {
      origins_.push_back({buffer, buffer.detach()});
      start_.push_back(buffer.clone());
    } else {
      origins_.push_back({.object = buffer, .version = version_of(buffer)});
      start_.push_back(buffer);
    }
  }
  changed_.assign(buffers.size(), kUnchanged);
  new_values_.assign(buffers.size(), {});
  messages_.clear();
  has_kept_ = false;
}

BufferChange StepBuffers::change_of(std::size_t index, const at::Tensor& buffer) const {
  const Origin& origin = origins_.at(index);
  if (origin.is_constant()) {
    if (buffer.is_same(origin.object) && version_of(buffer) == origin.version) return kUnchanged;
    fail_invalid(
        "job.steps: a shard has changed a buffer that is sparse, expanded, quantized, nested or a "
        "wrapper of other tensors. Change it after the commit, or make it a dense tensor with "
        "memory of its own");
  }
  if (!lies_at(buffer, origin.memory))
    return buffer.is_same(origin.object) ? kGivenOtherMemory : kReplaced;
  return is_known_to_be_same(buffer, start_[index]) ? kUnchanged : kChangedInPlace;
}

void StepBuffers::refuse_new_tie(std::size_t index, const Tensors& buffers,
                                 const Tensors& parameters) const {
  const at::Tensor& buffer = buffers[index];
  if (!buffer.has_storage()) return;
  bool is_tied = std::ranges::any_of(parameters, std::bind_front(overlaps, buffer));
  for (std::size_t other = 0; other < origins_.size(); ++other) {
    const Origin& origin = origins_[other];
    if (other == index || origin.is_constant()) continue;
    const bool was_tied = origin.object.is_same(buffer) && origins_[index].object.is_same(buffer);
    is_tied |= !was_tied && overlaps(buffer, buffers[other]);
  }
  if (!is_tied) return;
  fail_invalid(
      "job.steps: a shard has made a buffer share the memory of another buffer or of a parameter, "
      "which other workers cannot follow. Assign a clone(), or do it after the commit");
}

void StepBuffers::put_back(std::size_t index, const at::Tensor& buffer, const Setter& set) {
  Origin& origin = origins_[index];
  // The shard may have written to the old memory first. A parameter may share that memory, so the
  // copy must not count as a new version.
  if (!is_known_to_be_same(origin.memory, start_[index]))
    origin.memory.variable_data().copy_(start_[index]);
  // An old tensor that has become part of this shard's graph would break the next backward pass.
  if (!origin.object.is_leaf() && !buffer.is_same(origin.object))
    origin.object = origin.memory.detach();
  if (!lies_at(origin.object, origin.memory)) origin.object.set_data(origin.memory);
  if (!buffer.is_same(origin.object)) set(index, origin.object);
}

void StepBuffers::after_shard(const Tensors& buffers, const Tensors& parameters, const Setter& set,
                              bool may_win) {
  const bool is_first = may_win && !std::exchange(has_kept_, true);
  const auto is_alike = [](const at::Tensor& a, const at::Tensor& b) {
    return a.is_nested() || b.is_nested() || (a.sizes() == b.sizes() && a.dtype() == b.dtype());
  };
  if (!std::ranges::equal(buffers, start_, is_alike)) {
    fail_invalid(
        "job.steps: a module's buffer changed its shape or type in a step. Run one forward pass "
        "before the loop");
  }
  const at::NoGradGuard no_grad;
  BufferChanges changed;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    changed.push_back(change_of(i, buffers[i]));
    if (has_other_memory(changed[i])) refuse_new_tie(i, buffers, parameters);
  }
  if (is_first) {
    changed_ = changed;
    make_room();
  }
  // All are read before any is put back, since they may share memory.
  for (std::size_t i = 0; is_first && i < start_.size(); ++i) {
    if (changed[i] != kUnchanged) new_values_[i].copy_(buffers[i]);
  }
  for (std::size_t i = 0; i < start_.size(); ++i) {
    if (changed[i] == kChangedInPlace) buffers[i].copy_(start_[i]);
    if (has_other_memory(changed[i])) {
      put_back(i, buffers[i], set);
    } else {
      origins_[i].object = buffers[i];
    }
  }
}

void StepBuffers::make_room() {
  const auto room_for = [this](std::size_t i) {
    const auto bytes = static_cast<std::int64_t>(start_[i].nbytes());
    return (bytes + kAlignBytes - 1) / kAlignBytes * kAlignBytes;
  };
  std::map<std::string, std::vector<std::size_t>> by_device;
  for (std::size_t i = 0; i < start_.size(); ++i) {
    if (changed_.at(i) != kUnchanged) by_device[start_[i].device().str()].push_back(i);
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

void StepBuffers::share(Communicator& ranks, int root, const BufferChanges& changed) {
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

void StepBuffers::apply(const Tensors& buffers, const Setter& set) {
  origins_.clear();
  const at::NoGradGuard no_grad;
  for (std::size_t i = 0; i < start_.size(); ++i) {
    const at::Tensor& buffer = buffers.at(i);
    if (changed_[i] == kChangedInPlace) buffer.copy_(new_values_[i]);
    if (!has_other_memory(changed_[i])) continue;
    // Strides decide the order of sums, and so the bits. They are the old tensor's, which every
    // worker has, but without its gaps or overlaps.
    const at::Tensor fresh = at::empty_like(buffer).copy_(new_values_[i]);
    if (changed_[i] == kReplaced) {
      set(i, fresh.requires_grad_(buffer.is_leaf() && buffer.requires_grad()));
    } else {
      buffer.set_data(fresh);
    }
  }
}

}  // namespace convoy::train
