// Highway compiles this file once for each instruction set and picks one at run time.

#include "collective/reduce.h"

#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collective/reduce.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace convoy::collective::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kLookAhead = 4096;

// A format says how stored elements become the lanes that are computed with, and back.

template <typename T>
struct Plain {
  using Stored = T;
  using Lane = T;
  using Tag = hn::ScalableTag<T>;
  static HWY_INLINE hn::Vec<Tag> load(const std::byte* from) {
    return hn::LoadU(Tag(), reinterpret_cast<const T*>(from));
  }
  static HWY_INLINE void store(hn::Vec<Tag> value, std::byte* to) {
    hn::StoreU(value, Tag(), reinterpret_cast<T*>(to));
  }
};

// Highway 1.0 truncates when it narrows to bfloat16, and to float16 on older processors, where it
// also loses infinities. So the half formats convert with integer operations.
struct Half {
  using Stored = std::uint16_t;
  using Lane = float;
  using Tag = hn::ScalableTag<float>;
  using BitsTag = hn::RebindToSigned<Tag>;
  using Bits = hn::Vec<BitsTag>;
  using StoredTag = hn::Rebind<Stored, Tag>;

  static HWY_INLINE Bits all(std::int32_t value) { return hn::Set(BitsTag(), value); }
  static HWY_INLINE Bits bits(hn::Vec<Tag> value) { return hn::BitCast(BitsTag(), value); }
  static HWY_INLINE hn::Vec<Tag> real(Bits value) { return hn::BitCast(Tag(), value); }
  static HWY_INLINE Bits widen(const std::byte* from) {
    return hn::PromoteTo(BitsTag(), hn::LoadU(StoredTag(), reinterpret_cast<const Stored*>(from)));
  }
  /// Stores `magnitude` under the sign of the float32 in `source`.
  static HWY_INLINE void narrow(Bits magnitude, Bits source, std::byte* to) {
    const Bits sign = hn::And(hn::ShiftRight<16>(source), all(0x8000));
    hn::StoreU(hn::DemoteTo(StoredTag(), hn::Or(magnitude, sign)), StoredTag(),
               reinterpret_cast<Stored*>(to));
  }
  /// Drops the low bits, rounding to nearest even.
  template <int kBits>
  static HWY_INLINE Bits round_off(Bits value) {
    const Bits odd = hn::And(hn::ShiftRight<kBits>(value), all(1));
    return hn::ShiftRight<kBits>(hn::Add(hn::Add(value, odd), all((1 << (kBits - 1)) - 1)));
  }
  static constexpr std::int32_t kMagnitude = 0x7fffffff;
  static constexpr std::int32_t kInfinity = 0x7f800000;
};

struct BFloat16 : Half {
  static HWY_INLINE hn::Vec<Tag> load(const std::byte* from) {
    return real(hn::ShiftLeft<16>(widen(from)));
  }
  static HWY_INLINE void store(hn::Vec<Tag> value, std::byte* to) {
    const Bits magnitude = hn::And(bits(value), all(kMagnitude));
    const Bits rounded = round_off<16>(hn::Min(magnitude, all(kInfinity)));
    narrow(hn::IfThenElse(hn::Gt(magnitude, all(kInfinity)), all(0x7fc0), rounded), bits(value),
           to);
  }
};

struct Float16 : Half {
  static constexpr std::int32_t kBiasGap = (127 - 15) << 23;
  static constexpr std::int32_t kSmallestNormal = (127 - 14) << 23;
  static constexpr std::int32_t kOverflow = (127 + 16) << 23;
  // The last place of 0.5 in float32 is worth 2^-24, the spacing of float16's subnormals.
  static constexpr std::int32_t kOneHalf = 126 << 23;

  static HWY_INLINE hn::Vec<Tag> load(const std::byte* from) {
    const Bits stored = widen(from);
    const Bits magnitude = hn::And(stored, all(0x7fff));
    const Bits shifted = hn::ShiftLeft<13>(magnitude);
    const Bits subnormal =
        bits(hn::Sub(real(hn::Or(magnitude, all(kOneHalf))), real(all(kOneHalf))));
    Bits result = hn::Add(shifted, all(kBiasGap));
    result = hn::IfThenElse(hn::Lt(magnitude, all(0x400)), subnormal, result);
    result =
        hn::IfThenElse(hn::Gt(magnitude, all(0x7bff)), hn::Or(shifted, all(kInfinity)), result);
    return real(hn::Or(result, hn::ShiftLeft<16>(hn::And(stored, all(0x8000)))));
  }
  static HWY_INLINE void store(hn::Vec<Tag> value, std::byte* to) {
    const Bits magnitude = hn::And(bits(value), all(kMagnitude));
    const Bits subnormal =
        hn::Sub(bits(hn::Add(real(magnitude), real(all(kOneHalf)))), all(kOneHalf));
    Bits result = round_off<13>(hn::Sub(hn::Min(magnitude, all(kOverflow)), all(kBiasGap)));
    result = hn::IfThenElse(hn::Lt(magnitude, all(kSmallestNormal)), subnormal, result);
    result = hn::IfThenElse(hn::Gt(magnitude, all(kInfinity)), all(0x7e00), result);
    narrow(result, bits(value), to);
  }
};

/// Highway 1.0 lacks a product for some integer widths.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> multiply_by_lane(Tag tag, hn::Vec<Tag> a, hn::Vec<Tag> b) {
  using Lane = hn::TFromD<Tag>;
  std::array<Lane, hn::MaxLanes(Tag())> left{};
  std::array<Lane, hn::MaxLanes(Tag())> right{};
  hn::StoreU(a, tag, left.data());
  hn::StoreU(b, tag, right.data());
  for (std::size_t i = 0; i < left.size(); ++i) {
    left[i] = static_cast<Lane>(static_cast<std::uint64_t>(left[i]) *
                                static_cast<std::uint64_t>(right[i]));
  }
  return hn::LoadU(tag, left.data());
}

template <ReduceOp kOp, typename Tag>
HWY_INLINE hn::Vec<Tag> combine(Tag tag, hn::Vec<Tag> a, hn::Vec<Tag> b) {
  constexpr bool kFloating = std::is_floating_point_v<hn::TFromD<Tag>>;
  if constexpr (kOp == ReduceOp::kSum || kOp == ReduceOp::kMean) {
    return hn::Add(a, b);
  } else if constexpr (kOp == ReduceOp::kProduct && kFloating) {
    return hn::Mul(a, b);
  } else if constexpr (kOp == ReduceOp::kProduct) {
    return multiply_by_lane(tag, a, b);
  } else if constexpr (kFloating) {
    const auto beats = kOp == ReduceOp::kMin ? hn::Lt(b, a) : hn::Gt(b, a);
    return hn::IfThenElse(hn::Or(beats, hn::Not(hn::Eq(b, b))), b, a);
  } else {
    return kOp == ReduceOp::kMin ? hn::Min(a, b) : hn::Max(a, b);
  }
}

template <typename Format, ReduceOp kOp>
HWY_INLINE auto finish(hn::Vec<typename Format::Tag> total, std::size_t inputs) {
  if constexpr (kOp == ReduceOp::kMean) {
    using Lane = typename Format::Lane;
    const typename Format::Tag tag;
    // For a power of two the product has the same bits as the quotient, and is much quicker.
    return std::has_single_bit(inputs)
               ? hn::Mul(total, hn::Set(tag, Lane{1} / static_cast<Lane>(inputs)))
               : hn::Div(total, hn::Set(tag, static_cast<Lane>(inputs)));
  } else {
    return total;
  }
}

/// With arrays for spans, the compiler unrolls the inner loops and keeps pointers in registers.
/// `after_loads` is called with each offset, between reading and writing there.
template <typename Format, ReduceOp kOp, typename Inputs, typename Outputs, typename AfterLoads>
HWY_INLINE void reduce_vectors(const Inputs inputs, const Outputs outputs, std::size_t bytes,
                               const AfterLoads after_loads) {
  const typename Format::Tag tag;
  const std::size_t stride = hn::Lanes(tag) * sizeof(typename Format::Stored);
  for (std::size_t at = 0; at < bytes; at += stride) {
    // The processor's own prefetcher stops at every page.
    for (const std::byte* input : inputs) __builtin_prefetch(input + at + kLookAhead, 0, 2);
    auto total = Format::load(inputs[0] + at);
    for (std::size_t i = 1; i < inputs.size(); ++i) {
      total = combine<kOp>(tag, total, Format::load(inputs[i] + at));
    }
    after_loads(at);
    total = finish<Format, kOp>(total, inputs.size());
    for (std::byte* output : outputs) Format::store(total, output + at);
  }
}

struct Nothing {
  void operator()(std::size_t /*at*/) const {}
};

template <typename Format>
struct CopyVector {
  HWY_INLINE void operator()(std::size_t at) const {
    using Stored = typename Format::Stored;
    const hn::Rebind<Stored, typename Format::Tag> tag;
    __builtin_prefetch(from + at + kLookAhead, 0, 2);
    hn::StoreU(hn::LoadU(tag, reinterpret_cast<const Stored*>(from + at)), tag,
               reinterpret_cast<Stored*>(to + at));
  }
  const std::byte* from;
  std::byte* to;
};

template <typename Format, ReduceOp kOp>
void reduce_all(std::span<const std::byte* const> inputs, std::span<std::byte* const> outputs,
                std::size_t count, Refill refill) {
  const typename Format::Tag tag;
  const std::size_t rest = count % hn::Lanes(tag) * sizeof(typename Format::Stored);
  const std::size_t whole = count * sizeof(typename Format::Stored) - rest;
  if (refill.to != nullptr) {
    reduce_vectors<Format, kOp>(std::array{inputs[0], inputs[1]}, std::array{outputs[0]}, whole,
                                CopyVector<Format>{refill.from, refill.to});
  } else if (inputs.size() == 2 && outputs.size() == 1) {
    reduce_vectors<Format, kOp>(std::array{inputs[0], inputs[1]}, std::array{outputs[0]}, whole,
                                Nothing());
  } else if (inputs.size() == 2 && outputs.size() == 2) {
    reduce_vectors<Format, kOp>(std::array{inputs[0], inputs[1]},
                                std::array{outputs[0], outputs[1]}, whole, Nothing());
  } else {
    reduce_vectors<Format, kOp>(inputs, outputs, whole, Nothing());
  }
  if (rest == 0) return;

  // The last elements go through the same instructions, padded to one vector.
  HWY_ALIGN std::array<std::byte, HWY_MAX_BYTES> padded{};
  std::memcpy(padded.data(), inputs[0] + whole, rest);
  auto total = Format::load(padded.data());
  for (const std::byte* input : inputs.subspan(1)) {
    std::memcpy(padded.data(), input + whole, rest);
    total = combine<kOp>(tag, total, Format::load(padded.data()));
  }
  Format::store(finish<Format, kOp>(total, inputs.size()), padded.data());
  for (std::byte* output : outputs) std::memcpy(output + whole, padded.data(), rest);
}

using Kernel = void (*)(std::span<const std::byte* const>, std::span<std::byte* const>, std::size_t,
                        Refill);

/// Sums and products wrap, so signed integers share the kernels of `Wrapping`, their unsigned twin.
template <typename Format, typename Wrapping = Format>
Kernel kernel_for(ReduceOp op) {
  if (op == ReduceOp::kMin) return reduce_all<Format, ReduceOp::kMin>;
  if (op == ReduceOp::kMax) return reduce_all<Format, ReduceOp::kMax>;
  if (op == ReduceOp::kProduct) return reduce_all<Wrapping, ReduceOp::kProduct>;
  if constexpr (std::is_floating_point_v<typename Format::Lane>) {
    if (op == ReduceOp::kMean) return reduce_all<Format, ReduceOp::kMean>;
  }
  return reduce_all<Wrapping, ReduceOp::kSum>;
}

template <typename T>
Kernel integer_kernel_for(ReduceOp op) {
  return kernel_for<Plain<T>, Plain<std::make_unsigned_t<T>>>(op);
}

void reduce_any(DataType type, ReduceOp op, std::span<const std::byte* const> inputs,
                std::span<std::byte* const> outputs, std::size_t count, Refill refill) {
  // In the order of DataType.
  static constexpr std::array kSelectors{kernel_for<Plain<float>>,
                                         kernel_for<Plain<double>>,
                                         kernel_for<Float16>,
                                         kernel_for<BFloat16>,
                                         integer_kernel_for<std::int8_t>,
                                         integer_kernel_for<std::uint8_t>,
                                         integer_kernel_for<std::int16_t>,
                                         integer_kernel_for<std::uint16_t>,
                                         integer_kernel_for<std::int32_t>,
                                         integer_kernel_for<std::uint32_t>,
                                         integer_kernel_for<std::int64_t>,
                                         integer_kernel_for<std::uint64_t>};
  kSelectors.at(static_cast<std::size_t>(type))(op)(inputs, outputs, count, refill);
}

}  // namespace convoy::collective::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace convoy::collective {

HWY_EXPORT(reduce_any);

void reduce(DataType type, ReduceOp op, std::span<const std::byte* const> inputs,
            std::span<std::byte* const> outputs, std::size_t count) {
  HWY_DYNAMIC_DISPATCH(reduce_any)(type, op, inputs, outputs, count, {});
}

void reduce_and_refill(DataType type, ReduceOp op, const PairStep& step) {
  const std::array<const std::byte*, 2> inputs{step.own_first ? step.own : step.slot,
                                               step.own_first ? step.slot : step.own};
  const bool in_one_pass =
      step.refill_bytes == step.count * size_of(type) && step.refill_bytes % HWY_MAX_BYTES == 0;
  HWY_DYNAMIC_DISPATCH(reduce_any)(type, op, inputs, std::array{step.own}, step.count,
                                   in_one_pass ? Refill{step.refill, step.slot} : Refill());
  if (!in_one_pass) std::memcpy(step.slot, step.refill, step.refill_bytes);
}

}  // namespace convoy::collective
#endif
