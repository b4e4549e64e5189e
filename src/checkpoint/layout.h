#pragma once

// Which rank stores what: pure code, from which all ranks get the same answer.

#include "checkpoint/header.h"

namespace convoy::checkpoint {

enum class Sharing : std::uint8_t {
  kReplicated,  ///< Equal on all ranks, so one stores it.
  kBuffer,      ///< Like that, but a small one may differ, as batch norm's statistics do.
  kOwn,         ///< This rank's alone, under a name that no other has.
  kShard,       ///< A box of a tensor that the ranks hold together.
  kShardCopy,   ///< A box that another rank holds too, and stores.
};

struct TensorInfo {
  std::string name;
  std::string dtype;
  Shape whole;
  Box box;
  Sharing sharing = Sharing::kReplicated;
  std::string tied_to;  ///< An earlier tensor's name, if this is the same memory.

  bool operator==(const TensorInfo&) const = default;
};

/// One rank's part.
struct Layout {
  /// A piece is this tensor of the list, from this row on.
  struct Origin {
    std::size_t tensor;
    std::int64_t first_row;
  };
  Header header;
  std::string header_bytes;
  std::vector<Origin> origins;  ///< By piece.
  std::string common;           ///< A line for each tensor that all ranks must have alike.
};

Layout plan_layout(const std::vector<TensorInfo>& tensors, int rank, int world_size);

/// The name of a rank's own value of a tensor.
std::string own_name(const std::string& name, int rank);

}  // namespace convoy::checkpoint
