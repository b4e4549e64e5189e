#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/wire.h"

namespace convoy::train {

/// Gathers texts of any lengths by `gather_equal(all, own)`, which fills `all` with each rank's
/// `own`, all of one length. Texts that fit `usual` bytes need only one call.
template <typename GatherEqual>
std::vector<std::string> gather_text(const std::string& text, std::size_t ranks,
                                     const GatherEqual& gather_equal, std::size_t usual = 56) {
  const std::string framed = WireWriter().text(text).bytes();
  const std::size_t prefix = framed.size() - text.size();
  std::string all;
  for (std::size_t width = prefix + usual;;) {
    std::string own = framed.substr(0, width);
    own.resize(width);
    all.resize(ranks * width);
    gather_equal(all, own);

    std::size_t needed = width;
    std::vector<std::string> texts;
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      const std::string_view slot = std::string_view(all).substr(rank * width, width);
      const auto length = static_cast<std::size_t>(WireReader(slot).integer());
      needed = std::max(needed, prefix + length);
      texts.emplace_back(slot.substr(prefix, length));
    }
    if (std::exchange(width, needed) == needed) return texts;
  }
}

}  // namespace convoy::train
