#pragma once

// The loops over rows, for the instruction set that the processor has. None fuses a multiplication
// with an addition, so all give the same bits.

#include <cstdint>
#include <span>

namespace convoy::ps {

class Spec;

/// Update number `step`, from 1, of each row that is not null, by its row of `gradients`.
/// `rate_factor` is the scheduler's.
void optimize(const Spec& spec, std::int64_t step, double rate_factor, std::span<float* const> rows,
              const float* gradients);

/// Adds row i of `values` to `sums[places[i]]`. Places first come in rising order, and that first
/// row is copied. `seen` is how many have come in earlier calls, and is brought up to date.
void add_up(std::span<const std::uint32_t> places, const float* values, std::size_t dim,
            float* const* sums, std::uint32_t& seen);

/// Row i of `out` becomes `rows[places[i]]`.
void spread(std::span<const std::uint32_t> places, const float* const* rows, std::size_t dim,
            float* out);

/// Row i of `out` becomes `dim` floats from `offset` of `rows[i]`, unless that is null.
void gather(std::span<float* const> rows, std::size_t offset, std::size_t dim, float* out);

bool are_finite(std::span<const float> values);

double sum_of_squares(std::span<const float> values);

}  // namespace convoy::ps
