#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "collective/call.h"
#include "collective/lockstep.h"
#include "collective/segment.h"

namespace convoy::collective {

inline constexpr std::size_t kMaxMembers = 1024;

struct GroupOptions {
  std::string name;        ///< The same on all members, and unique on the machine.
  int member = 0;          ///< This process's index in `ranks`.
  std::vector<int> ranks;  ///< The number by which errors name each member.
  Duration timeout = 30min;
};

/// Buffers of every member, all mapped by all, so that a reduction needs no staging. A member may
/// have several copies, and chooses one for each call. A page takes memory once it is used.
class SharedBuffer {
 public:
  [[nodiscard]] std::byte* data(std::size_t copy = 0) const { return part(member_, copy); }
  [[nodiscard]] std::byte* part(std::size_t member, std::size_t copy) const {
    return segment_.data() + (member * shape_.copies + copy) * shape_.stride;
  }
  [[nodiscard]] std::size_t copies() const { return shape_.copies; }

 private:
  friend class Group;
  struct Shape {
    std::size_t stride;
    std::size_t copies;
  };
  SharedBuffer(Segment segment, Shape shape, std::size_t member, std::uint64_t number)
      : segment_(std::move(segment)), shape_(shape), member_(member), number_(number) {}
  Segment segment_;
  Shape shape_;
  std::size_t member_;
  std::uint64_t number_;
};

/// The order in which a reduction combines the members' inputs.
enum class Order : std::uint8_t {
  kByMember,  ///< ((0 + 1) + 2) + 3
  kPairwise,  ///< (0 + 1) + (2 + 3), with each partial result rounded to the inputs' type.
};

/// Collectives among the processes of one machine.
///
/// All members make the same calls in the same order, one at a time, and get identical bits.
/// Counts are in elements. A call throws if a peer is dead, is later than the timeout, or made
/// another call; its output is then undefined, and every later call throws too.
class Group {
 public:
  /// Returns once all members have joined.
  explicit Group(const GroupOptions& options);

  void barrier();
  void all_reduce(std::byte* data, std::size_t count, DataType type, ReduceOp op);
  void all_reduce(const SharedBuffer& buffer, std::uint8_t copy, std::size_t count, DataType type,
                  ReduceOp op);

  /// Member m gets the reduction of every member's `inputs[m]`.
  void reduce_scatter(std::span<const std::byte* const> inputs, std::byte* output,
                      std::size_t count, DataType type, ReduceOp op,
                      Order order = Order::kByMember);

  /// `outputs[m]` gets member m's input.
  void all_gather(const std::byte* input, std::span<std::byte* const> outputs, std::size_t count,
                  DataType type);
  void broadcast(std::byte* data, std::size_t count, DataType type, int root_member);

  /// Member m gets `leaving[m]`, and `output` gets `arriving[m]` bytes from each member in turn.
  /// All members pass the same `longest`, which none of those sizes exceeds.
  void all_to_all(std::span<const std::span<const std::byte>> leaving, std::byte* output,
                  std::span<const std::int64_t> arriving, std::size_t longest);

  /// Zeroed and page-aligned. The last copy is made the fastest. It may outlive the group.
  std::shared_ptr<SharedBuffer> allocate(std::size_t bytes, std::uint8_t copies = 1);

  /// Checks that all members are about to make `call`, which travels another way.
  void agree(const Call& call);

  void set_timeout(Duration timeout) { timeout_ = timeout; }

  /// Ends the group for all members with this error. Any thread may call it.
  void abandon(const Error& error) { lockstep_.abandon(error); }

 private:
  [[nodiscard]] std::byte* slot(std::size_t member, std::size_t parity) const;
  void step(const Call& call, bool first);
  void check(const Call& call) const;
  void reduce_everywhere(std::byte* data, const Call& call);
  void reduce_in_pair(std::byte* data, const Call& call);
  void reduce_by_owner(std::byte* data, const Call& call);

  std::size_t member_;
  std::vector<int> ranks_;
  std::size_t size_;
  Duration timeout_;
  SegmentSource source_;
  Segment segment_;
  Lockstep lockstep_;
  std::uint64_t buffers_allocated_ = 0;
  std::vector<const std::byte*> inputs_;  ///< Scratch, so that a call allocates nothing.
  std::vector<std::byte*> outputs_;
};

}  // namespace convoy::collective
