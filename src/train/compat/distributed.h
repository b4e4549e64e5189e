#pragma once

// The private parts of c10d that Convoy needs.

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

/// From 2.14 on, `torch.distributed` calls `gather_single` on a backend, so ours must override it.
#define CONVOY_HAS_GATHER_SINGLE (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14)

namespace convoy::train {

/// An all-gather into one flat tensor. This is the one name for it that all supported versions
/// have.
inline auto all_gather_flat(auto& backend, at::Tensor& all, at::Tensor& own) {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return backend._allgather_base(all, own);
#pragma GCC diagnostic pop
}

/// Torch hands the same PrefixStore to every later subgroup, so a new connection must replace the
/// old one inside it. PrefixStore has no function for that.
struct PrefixStoreAccess : c10d::PrefixStore {
  static auto& inner_of(c10d::PrefixStore& store) { return store.*&PrefixStoreAccess::store_; }
};

}  // namespace convoy::train
