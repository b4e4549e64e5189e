// Private memory travels through slots: each member owns two, and fills them in turn, one chunk a
// step. A slot stays in the cache, so a large buffer is read from memory once and written once.
//
// With N members and n bytes, each member reads from the others' caches:
//   reduce_everywhere   (N-1) n      in one step a chunk, for little data
//   reduce_in_pair      n            for N = 2; a cache line that brings the peer's data takes this
//                                    member's next back, so it crosses between cores half as often
//   reduce_by_owner     2 (N-1) n/N  in two steps a chunk
//   a SharedBuffer      (N-1) n/N    in two steps in all, and writes as much; nothing is staged,
//                                    and a member whose core is free takes a larger share
//
// All four combine the inputs in member order, so they give the same bits.

#include "collective/group.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "collective/reduce.h"

namespace convoy::collective {
namespace {

constexpr std::size_t kPage = 4096;
constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kSlotBytes = std::size_t{128} << 10;
constexpr std::size_t kSmallBytes = std::size_t{32} << 10;  // Summed over the members.
constexpr std::size_t kPairChunkBytes = std::size_t{64} << 10;
constexpr std::size_t kSharedPartBytes = std::size_t{256} << 10;
static_assert(kSlotBytes / kMaxMembers >= kCacheLine);

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

struct Range {
  std::size_t offset;
  std::size_t bytes;
};

/// One of `parts` parts of `bytes`, which share no cache line.
Range part_of(std::size_t bytes, std::size_t number, std::size_t parts) {
  const std::size_t each = round_up((bytes + parts - 1) / parts, kCacheLine);
  const std::size_t offset = std::min(bytes, number * each);
  return {offset, std::min(each, bytes - offset)};
}

/// The most that each member's part of a slot can hold.
std::size_t part_capacity(std::size_t members) {
  return kSlotBytes / members / kCacheLine * kCacheLine;
}

template <typename Visit>
void for_each_chunk(const Call& call, std::size_t chunk_bytes, const Visit& visit) {
  const std::size_t bytes = call.count * size_of(call.type);
  for (std::size_t offset = 0; offset < bytes; offset += chunk_bytes) {
    visit(Range{offset, std::min(chunk_bytes, bytes - offset)});
  }
}

std::size_t slots_offset(std::size_t members) {
  return round_up(Lockstep::memory_needed(members), kPage);
}

std::size_t checked_member(const GroupOptions& options) {
  if (options.ranks.size() > kMaxMembers || options.member < 0 ||
      std::cmp_greater_equal(options.member, options.ranks.size())) {
    fail_invalid("cannot be member ", options.member, " of ", options.ranks.size(),
                 ": a machine's group has 1 to ", kMaxMembers, " members");
  }
  return static_cast<std::size_t>(options.member);
}

}  // namespace

Group::Group(const GroupOptions& options)
    : member_(checked_member(options)),
      ranks_(options.ranks),
      size_(ranks_.size()),
      timeout_(options.timeout),
      source_(options.name, options.member, ranks_, Clock::now() + timeout_),
      segment_(
          source_.share(slots_offset(size_) + size_ * 2 * kSlotBytes, Clock::now() + timeout_)),
      lockstep_(segment_.data(), options.member, ranks_),
      inputs_(size_),
      outputs_(size_) {
  barrier();
}

std::byte* Group::slot(std::size_t member, std::size_t parity) const {
  return segment_.data() + slots_offset(size_) + (member * 2 + parity) * kSlotBytes;
}

void Group::check(const Call& call) const {
  lockstep_.check_usable();
  if (call.op == ReduceOp::kMean && !is_floating(call.type)) {
    fail_invalid("cannot run ", describe(call), ": a mean needs a floating-point type");
  }
}

void Group::step(const Call& call, bool first) {
  if (first) {
    lockstep_.begin(call, timeout_);
  } else {
    lockstep_.advance();
  }
}

void Group::agree(const Call& call) {
  check(call);
  step(call, true);
}

void Group::barrier() { agree({.operation = Operation::kBarrier}); }

void Group::all_reduce(std::byte* data, std::size_t count, DataType type, ReduceOp op) {
  const Call call{.operation = Operation::kAllReduce, .type = type, .op = op, .count = count};
  check(call);
  if (count == 0 || size_ == 1) {
    step(call, true);
  } else if (size_ == 2 && count * size_of(type) > kPairChunkBytes) {
    reduce_in_pair(data, call);
  } else if (size_ == 2 || count * size_of(type) * size_ <= kSmallBytes) {
    reduce_everywhere(data, call);
  } else {
    reduce_by_owner(data, call);
  }
}

void Group::reduce_everywhere(std::byte* data, const Call& call) {
  for_each_chunk(call, kSlotBytes, [&](Range chunk) {
    const std::size_t parity = lockstep_.next_parity();
    std::byte* const mine = data + chunk.offset;
    std::memcpy(slot(member_, parity), mine, chunk.bytes);
    step(call, chunk.offset == 0);
    for (std::size_t m = 0; m < size_; ++m) inputs_[m] = m == member_ ? mine : slot(m, parity);
    reduce(call.type, call.op, inputs_, std::array{mine}, chunk.bytes / size_of(call.type));
  });
}

void Group::reduce_in_pair(std::byte* data, const Call& call) {
  const std::size_t parity = lockstep_.next_parity();
  const std::size_t total = call.count * size_of(call.type);
  std::memcpy(slot(member_, parity), data, kPairChunkBytes);
  std::size_t holder = 1 - member_;  // Whose slot holds the peer's chunk. The two swap each step.
  for_each_chunk(call, kPairChunkBytes, [&](Range chunk) {
    step(call, chunk.offset == 0);
    const std::size_t next = chunk.offset + chunk.bytes;
    reduce_and_refill(call.type, call.op,
                      {.own = data + chunk.offset,
                       .slot = slot(holder, parity),
                       .own_first = member_ == 0,
                       .count = chunk.bytes / size_of(call.type),
                       .refill = data + next,
                       .refill_bytes = std::min(kPairChunkBytes, total - next)});
    holder = 1 - holder;
  });
  // This used the slots of one parity throughout, and the next call may begin with the same.
  lockstep_.advance();
}

void Group::reduce_by_owner(std::byte* data, const Call& call) {
  for_each_chunk(call, part_capacity(size_) * size_, [&](Range chunk) {
    const std::size_t parity = lockstep_.next_parity();
    std::byte* const base = data + chunk.offset;
    const Range own = part_of(chunk.bytes, member_, size_);
    const std::size_t after = own.offset + own.bytes;
    std::memcpy(slot(member_, parity), base, own.offset);
    std::memcpy(slot(member_, parity) + after, base + after, chunk.bytes - after);
    step(call, chunk.offset == 0);

    for (std::size_t m = 0; m < size_; ++m) {
      inputs_[m] = (m == member_ ? base : slot(m, parity)) + own.offset;
    }
    reduce(call.type, call.op, inputs_, std::array{base + own.offset, slot(member_, 1 - parity)},
           own.bytes / size_of(call.type));
    step(call, false);

    for (std::size_t m = 0; m < size_; ++m) {
      const Range part = part_of(chunk.bytes, m, size_);
      if (m != member_) std::memcpy(base + part.offset, slot(m, 1 - parity), part.bytes);
    }
  });
}

void Group::all_reduce(const SharedBuffer& buffer, std::uint8_t copy, std::size_t count,
                       DataType type, ReduceOp op) {
  const std::size_t bytes = count * size_of(type);
  if (bytes > buffer.shape_.stride || copy >= buffer.shape_.copies) {
    fail_invalid("a shared buffer has no copy ", int{copy}, " of ", bytes, " bytes");
  }
  agree({.operation = Operation::kAllReduce,
         .type = type,
         .op = op,
         .copy = copy,
         .count = count,
         .shared_buffer = buffer.number_});
  const std::size_t parts = std::max(size_, bytes / kSharedPartBytes);
  while (const auto part = lockstep_.take_part(parts)) {
    const Range range = part_of(bytes, *part, parts);
    for (std::size_t m = 0; m < size_; ++m)
      inputs_[m] = outputs_[m] = buffer.part(m, lockstep_.call_of(m).copy) + range.offset;
    reduce(type, op, inputs_, outputs_, range.bytes / size_of(type));
  }
  lockstep_.advance();
}

void Group::reduce_scatter(std::span<const std::byte* const> inputs, std::byte* output,
                           std::size_t count, DataType type, ReduceOp op, Order order) {
  const Call call{.operation = Operation::kReduceScatter, .type = type, .op = op, .count = count};
  check(call);
  if (inputs.size() != size_) fail_invalid(describe(call), " needs one input for each rank");
  if (count == 0) step(call, true);
  const std::size_t capacity = part_capacity(size_);
  for_each_chunk(call, capacity, [&](Range chunk) {
    const std::size_t parity = lockstep_.next_parity();
    for (std::size_t m = 0; m < size_; ++m) {
      if (m == member_) {
        inputs_[m] = inputs[m] + chunk.offset;
      } else {
        inputs_[m] = slot(m, parity) + member_ * capacity;
        std::memcpy(slot(member_, parity) + m * capacity, inputs[m] + chunk.offset, chunk.bytes);
      }
    }
    step(call, chunk.offset == 0);
    const std::size_t elements = chunk.bytes / size_of(type);
    std::span<const std::byte*> terms = inputs_;
    // A partial result goes to the part of a slot that only this member reads.
    for (std::size_t width = 2; order == Order::kPairwise && terms.size() > 2; width *= 2) {
      for (std::size_t i = 0; i < terms.size() / 2; ++i) {
        std::byte* const partial = slot(i * width, parity) + member_ * capacity;
        reduce(type, op, terms.subspan(2 * i, 2), std::array{partial}, elements);
        terms[i] = partial;
      }
      if (terms.size() % 2 == 1) terms[terms.size() / 2] = terms.back();
      terms = terms.first((terms.size() + 1) / 2);
    }
    reduce(type, op, terms, std::array{output + chunk.offset}, elements);
  });
}

void Group::all_gather(const std::byte* input, std::span<std::byte* const> outputs,
                       std::size_t count, DataType type) {
  const Call call{.operation = Operation::kAllGather, .type = type, .count = count};
  check(call);
  if (outputs.size() != size_) fail_invalid(describe(call), " needs one output for each rank");
  if (count == 0) step(call, true);
  for_each_chunk(call, kSlotBytes, [&](Range chunk) {
    const std::size_t parity = lockstep_.next_parity();
    std::memcpy(slot(member_, parity), input + chunk.offset, chunk.bytes);
    step(call, chunk.offset == 0);
    for (std::size_t m = 0; m < size_; ++m) {
      if (m == member_ && outputs[m] == input) continue;
      std::memcpy(outputs[m] + chunk.offset, slot(m, parity), chunk.bytes);
    }
  });
}

void Group::all_to_all(std::span<const std::span<const std::byte>> leaving, std::byte* output,
                       std::span<const std::int64_t> arriving, std::size_t longest) {
  const Call call{.operation = Operation::kAllToAll, .count = longest};
  check(call);
  if (longest == 0) step(call, true);
  std::ranges::copy(leaving[member_],
                    output + std::reduce(arriving.begin(), arriving.begin() + member_));
  const std::size_t capacity = part_capacity(size_);
  for_each_chunk(call, capacity, [&](Range chunk) {
    const std::size_t parity = lockstep_.next_parity();
    const auto bytes_of = [&](std::size_t all) {
      return std::min(all - std::min(all, chunk.offset), chunk.bytes);
    };
    for (std::size_t m = 0; m < size_; ++m) {
      if (const std::size_t bytes = bytes_of(leaving[m].size()); bytes > 0 && m != member_)
        std::memcpy(slot(member_, parity) + m * capacity, &leaving[m][chunk.offset], bytes);
    }
    step(call, chunk.offset == 0);
    for (std::size_t m = 0, start = 0; m < size_; start += arriving[m++]) {
      if (const std::size_t bytes = bytes_of(arriving[m]); bytes > 0 && m != member_)
        std::memcpy(output + start + chunk.offset, slot(m, parity) + member_ * capacity, bytes);
    }
  });
}

void Group::broadcast(std::byte* data, std::size_t count, DataType type, int root_member) {
  const auto root = static_cast<std::size_t>(root_member);
  if (root >= size_) fail_invalid("cannot broadcast from rank ", root_member, " of ", size_);
  const Call call{
      .operation = Operation::kBroadcast, .type = type, .root = ranks_[root], .count = count};
  check(call);
  if (count == 0) step(call, true);
  for_each_chunk(call, kSlotBytes, [&](Range chunk) {
    std::byte* const staged = slot(root, lockstep_.next_parity());
    if (member_ == root) std::memcpy(staged, data + chunk.offset, chunk.bytes);
    step(call, chunk.offset == 0);
    if (member_ != root) std::memcpy(data + chunk.offset, staged, chunk.bytes);
  });
}

std::shared_ptr<SharedBuffer> Group::allocate(std::size_t bytes, std::uint8_t copies) {
  agree({.operation = Operation::kAllocate, .count = bytes * copies});
  const bool large = bytes >= Segment::kHugePage;
  const std::size_t stride =
      round_up(std::max<std::size_t>(bytes, 1), large ? Segment::kHugePage : kPage);
  std::shared_ptr<SharedBuffer> buffer(
      new SharedBuffer(source_.share(stride * copies * size_, Clock::now() + timeout_),
                       {stride, copies}, member_, ++buffers_allocated_));
  if (!large) return buffer;
  // Its own part first, so that the pages lie on its NUMA node.
  Segment::use_huge_pages(buffer->data(copies - 1), bytes);
  lockstep_.advance();
  for (std::size_t m = 0; m < size_; ++m) {
    if (m != member_) Segment::use_huge_pages(buffer->part(m, copies - 1), bytes);
  }
  return buffer;
}

}  // namespace convoy::collective
