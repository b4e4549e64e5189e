#pragma once

// XXH3, with 64 bits and seed 0.

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace convoy {

std::uint64_t checksum_of(std::string_view bytes);

/// 16 hexadecimal digits, as `xxhsum -H3` prints them.
std::string checksum_text(std::uint64_t checksum);

/// The checksum of bytes that come in several pieces.
class Checksum {
 public:
  Checksum();
  ~Checksum();

  void add(std::string_view bytes);
  [[nodiscard]] std::uint64_t value() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace convoy
