#pragma once

#include "train/reduce/exchange.h"

namespace convoy::train {

/// Every rank has all the tensors, and `pieces[r]` lists those whose values rank r holds. This
/// gives each rank the others' values, with about 256 MiB of extra memory. A tensor needs a first
/// dimension, and must not be empty.
void all_gather_in_place(Exchange& exchange, const std::vector<std::vector<at::Tensor>>& pieces);

}  // namespace convoy::train
