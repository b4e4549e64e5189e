#include "checkpoint/finite.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>

namespace convoy::checkpoint {

bool is_finite(const std::string& dtype, std::string_view bytes) {
  // For each element in 64 bits, the bits below the sign that are all set in a NaN or an infinity.
  static const std::map<std::string, std::uint64_t> kExponents{
      {"F64", 0x7ff0'0000'0000'0000},     {"C128", 0x7ff0'0000'0000'0000},
      {"F32", 0x7f80'0000'7f80'0000},     {"C64", 0x7f80'0000'7f80'0000},
      {"F16", 0x7c00'7c00'7c00'7c00},     {"C32", 0x7c00'7c00'7c00'7c00},
      {"BF16", 0x7f80'7f80'7f80'7f80},    {"BC32", 0x7f80'7f80'7f80'7f80},
      {"F8_E5M2", 0x7c7c'7c7c'7c7c'7c7c}, {"F8_E4M3", 0x7f7f'7f7f'7f7f'7f7f}};
  const auto found = kExponents.find(dtype);
  if (found == kExponents.end()) return true;

  // Adding 1 to an exponent carries into the place of the sign only if all its bits are set.
  const std::uint64_t exponents = found->second;
  const std::uint64_t ones = exponents & ~(exponents << 1);
  const std::uint64_t signs = exponents + ones;
  std::uint64_t sums = 0;
  std::array<std::uint64_t, 128> words{};  // A fixed count lets the compiler use vectors.
  for (; !bytes.empty(); bytes.remove_prefix(std::min(bytes.size(), sizeof words))) {
    std::memcpy(words.data(), bytes.data(), std::min(bytes.size(), sizeof words));
    for (const std::uint64_t word : words) sums |= (word & exponents) + ones;
  }
  return (sums & signs) == 0;
}

}  // namespace convoy::checkpoint
