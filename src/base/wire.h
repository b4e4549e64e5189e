#pragma once

// Messages as a row of fields: 8-byte big-endian integers, and byte strings behind their length.

#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"

namespace convoy {

class WireWriter {
 public:
  WireWriter& integer(std::int64_t value) {
    for (int shift = 56; shift >= 0; shift -= 8) {
      bytes_ += static_cast<char>(static_cast<std::uint64_t>(value) >> shift);
    }
    return *this;
  }
  WireWriter& count(std::size_t value) { return integer(static_cast<std::int64_t>(value)); }
  WireWriter& flag(bool value) { return integer(value ? 1 : 0); }
  WireWriter& text(std::string_view value) {
    count(value.size());
    bytes_ += value;
    return *this;
  }

  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

/// Throws where the message is shorter than its fields claim.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  std::int64_t integer() {
    std::uint64_t value = 0;
    for (const char byte : take(8)) value = value << 8 | static_cast<unsigned char>(byte);
    return static_cast<std::int64_t>(value);
  }
  /// The number of bytes or items that follow.
  std::size_t count() {
    const auto value = static_cast<std::uint64_t>(integer());
    if (value > rest_.size()) fail_invalid("a message claims more than it holds");
    return value;
  }
  bool flag() { return integer() != 0; }
  std::string text() { return std::string(take(count())); }

 private:
  std::string_view take(std::size_t size) {
    if (size > rest_.size()) fail_invalid("a message is cut short");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace convoy
