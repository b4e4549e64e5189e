// Highway compiles this file once for each instruction set and picks one at run time.

#include "ps/kernels.h"

#include <cmath>
#include <numeric>

#include "ps/spec.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ps/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace convoy::ps::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kRowsAhead = 8;
constexpr std::size_t kFloatsInALine = 16;

/// Calls `action.at(tag, index)` over `count` floats: whole vectors, and then one at a time.
template <typename Action>
HWY_INLINE void over(std::size_t count, const Action& action) {
  const hn::ScalableTag<float> wide;
  std::size_t index = 0;
  for (; index + hn::Lanes(wide) <= count; index += hn::Lanes(wide)) action.at(wide, index);
  for (; index < count; ++index) action.at(hn::CappedTag<float, 1>(), index);
}

HWY_INLINE void fetch(const float* row, std::size_t floats) {
  floats = std::min(floats, 16 * kFloatsInALine);
  for (std::size_t at = 0; at < floats; at += kFloatsInALine) __builtin_prefetch(row + at);
  __builtin_prefetch(row + floats - 1);
}

/// Rows lie all over the memory, so each is asked for a while before it is needed.
HWY_INLINE void fetch_ahead(std::span<float* const> rows, std::size_t now, std::size_t floats) {
  const float* row = now + kRowsAhead < rows.size() ? rows[now + kRowsAhead] : nullptr;
  if (row != nullptr) fetch(row, floats);
}

/// The same for a frame's rows, which a batch visits in the order of its own keys.
HWY_INLINE void fetch_ahead(std::span<const std::uint32_t> places, const float* const* rows,
                            std::size_t now, std::size_t floats) {
  if (now + 2 * kRowsAhead < places.size()) fetch(rows[places[now + 2 * kRowsAhead]], floats);
}

struct Copy {
  const float* from;
  float* to;
  template <typename Tag>
  HWY_INLINE void at(Tag tag, std::size_t i) const {
    hn::StoreU(hn::LoadU(tag, from + i), tag, to + i);
  }
};

/// Copies if `is_first`, and otherwise adds. Which of the two is too random to branch on.
struct CopyOrAdd {
  const float* from;
  float* to;
  bool is_first;
  template <typename Tag>
  HWY_INLINE void at(Tag tag, std::size_t i) const {
    const auto copies = hn::Gt(hn::Set(tag, static_cast<float>(is_first)), hn::Zero(tag));
    const auto value = hn::LoadU(tag, from + i);
    hn::StoreU(hn::IfThenElse(copies, value, hn::Add(hn::LoadU(tag, to + i), value)), tag, to + i);
  }
};

template <Optimizer kKind>
struct Step {
  std::size_t dim;
  float rate;
  float eps;
  float mean_rate;
  float square_rate;
  float decay;
  float root = 0;  ///< For row-wise AdaGrad: what the row's gradient is divided by.
  float* row = nullptr;
  const float* gradient = nullptr;

  template <typename Tag>
  HWY_INLINE hn::Vec<Tag> follow(Tag tag, float* average, hn::Vec<Tag> value, float by) const {
    const auto old = hn::LoadU(tag, average);
    const auto moved = hn::Add(old, hn::Mul(hn::Sub(value, old), hn::Set(tag, by)));
    hn::StoreU(moved, tag, average);
    return moved;
  }

  /// The order of the additions is fixed, so that it does not depend on the width of a vector.
  HWY_INLINE void add_to_sum_of_row() {
    constexpr std::size_t kSums = 8;
    std::array<float, kSums> sums{};
    for (std::size_t first = 0; first < dim; first += kSums) {
      for (std::size_t i = 0; i < std::min(kSums, dim - first); ++i) {
        const float value = gradient[first + i] + row[first + i] * decay;
        sums[i] += value * value;
      }
    }
    row[dim] += std::accumulate(sums.begin(), sums.end(), 0.0F) / static_cast<float>(dim);
    root = std::sqrt(row[dim]) + eps;
  }

  template <typename Tag>
  HWY_INLINE void at(Tag tag, std::size_t i) const {
    auto move = hn::LoadU(tag, gradient + i);
    if (decay != 0) move = hn::Add(move, hn::Mul(hn::LoadU(tag, row + i), hn::Set(tag, decay)));
    if constexpr (kKind == Optimizer::kRowwiseAdagrad) {
      move = hn::Div(move, hn::Set(tag, root));
    } else if constexpr (kKind == Optimizer::kAdagrad) {
      const auto sum = hn::Add(hn::LoadU(tag, row + dim + i), hn::Mul(move, move));
      hn::StoreU(sum, tag, row + dim + i);
      move = hn::Div(move, hn::Add(hn::Sqrt(sum), hn::Set(tag, eps)));
    } else if constexpr (kKind == Optimizer::kAdam) {
      const auto square = follow(tag, row + 2 * dim + i, hn::Mul(move, move), square_rate);
      move = hn::Div(follow(tag, row + dim + i, move, mean_rate),
                     hn::Add(hn::Sqrt(square), hn::Set(tag, eps)));
    }
    hn::StoreU(hn::Sub(hn::LoadU(tag, row + i), hn::Mul(move, hn::Set(tag, rate))), tag, row + i);
  }
};

template <Optimizer kKind>
void optimize_by(const Spec& spec, std::int64_t number, double rate_factor,
                 std::span<float* const> rows, const float* gradients) {
  const TableOptions& options = spec.options();
  double rate = options.follow_scheduler ? options.lr * rate_factor : options.lr;
  double eps = *options.eps;
  if constexpr (kKind == Optimizer::kAdam) {
    const double correction = std::sqrt(1 - std::pow(options.beta2, number));
    rate *= correction / (1 - std::pow(options.beta1, number));
    if (spec.dense_size() > 0) eps *= correction;  // Adam adds it after the correction.
  }
  Step<kKind> step{spec.dim(),
                   static_cast<float>(rate),
                   static_cast<float>(eps),
                   static_cast<float>(1 - options.beta1),
                   static_cast<float>(1 - options.beta2),
                   static_cast<float>(options.weight_decay)};
  const std::size_t width = spec.width();
  for (std::size_t i = 0; i < rows.size(); ++i) {
    fetch_ahead(rows, i, width);
    step.row = rows[i];
    step.gradient = gradients + i * step.dim;
    if (step.row == nullptr) continue;
    if constexpr (kKind == Optimizer::kRowwiseAdagrad) step.add_to_sum_of_row();
    over(step.dim, step);
  }
}

void optimize_rows(const Spec& spec, std::int64_t step, double rate_factor,
                   std::span<float* const> rows, const float* gradients) {
  switch (spec.optimizer()) {
    case Optimizer::kSgd:
      return optimize_by<Optimizer::kSgd>(spec, step, rate_factor, rows, gradients);
    case Optimizer::kAdagrad:
      return optimize_by<Optimizer::kAdagrad>(spec, step, rate_factor, rows, gradients);
    case Optimizer::kRowwiseAdagrad:
      return optimize_by<Optimizer::kRowwiseAdagrad>(spec, step, rate_factor, rows, gradients);
    case Optimizer::kAdam:
      return optimize_by<Optimizer::kAdam>(spec, step, rate_factor, rows, gradients);
  }
}

void add_rows(std::span<const std::uint32_t> places, const float* values, std::size_t dim,
              float* const* sums, std::uint32_t& seen) {
  std::uint32_t next = seen;
  for (std::size_t i = 0; i < places.size(); ++i) {
    fetch_ahead(places, sums, i, dim);
    const bool is_first = places[i] == next;
    over(dim, CopyOrAdd{values + i * dim, sums[places[i]], is_first});
    next += static_cast<std::uint32_t>(is_first);
  }
  seen = next;
}

void spread_rows(std::span<const std::uint32_t> places, const float* const* rows, std::size_t dim,
                 float* out) {
  for (std::size_t i = 0; i < places.size(); ++i) {
    fetch_ahead(places, rows, i, dim);
    over(dim, Copy{rows[places[i]], out + i * dim});
  }
}

void gather_rows(std::span<float* const> rows, std::size_t offset, std::size_t dim, float* out) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    fetch_ahead(rows, i, offset + dim);
    if (rows[i] != nullptr) over(dim, Copy{rows[i] + offset, out + i * dim});
  }
}

bool all_finite(std::span<const float> values) {
  // x - x is 0 for a finite x, and otherwise not a number, whose bits stay.
  const hn::ScalableTag<float> tag;
  auto bits = hn::Zero(tag);
  std::size_t i = 0;
  for (; i + hn::Lanes(tag) <= values.size(); i += hn::Lanes(tag)) {
    const auto value = hn::LoadU(tag, values.data() + i);
    bits = hn::Or(bits, hn::Sub(value, value));
  }
  bool finite = hn::AllTrue(tag, hn::Eq(bits, hn::Zero(tag)));
  for (; i < values.size(); ++i) finite &= std::isfinite(values[i]);
  return finite;
}

}  // namespace convoy::ps::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace convoy::ps {

HWY_EXPORT(optimize_rows);
HWY_EXPORT(add_rows);
HWY_EXPORT(spread_rows);
HWY_EXPORT(gather_rows);
HWY_EXPORT(all_finite);

void optimize(const Spec& spec, std::int64_t step, double rate_factor, std::span<float* const> rows,
              const float* gradients) {
  HWY_DYNAMIC_DISPATCH(optimize_rows)(spec, step, rate_factor, rows, gradients);
}

void add_up(std::span<const std::uint32_t> places, const float* values, std::size_t dim,
            float* const* sums, std::uint32_t& seen) {
  HWY_DYNAMIC_DISPATCH(add_rows)(places, values, dim, sums, seen);
}

void spread(std::span<const std::uint32_t> places, const float* const* rows, std::size_t dim,
            float* out) {
  HWY_DYNAMIC_DISPATCH(spread_rows)(places, rows, dim, out);
}

void gather(std::span<float* const> rows, std::size_t offset, std::size_t dim, float* out) {
  HWY_DYNAMIC_DISPATCH(gather_rows)(rows, offset, dim, out);
}

bool are_finite(std::span<const float> values) { return HWY_DYNAMIC_DISPATCH(all_finite)(values); }

double sum_of_squares(std::span<const float> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return sum;
}

}  // namespace convoy::ps
#endif
