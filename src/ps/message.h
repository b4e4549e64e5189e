#pragma once

// A message is a row of fields, each padded to 8 bytes: little-endian integers, and arrays behind
// their length. So arrays are written and read where they lie in the frame.

#include <algorithm>
#include <bit>
#include <span>

#include "base/error.h"
#include "base/memory.h"
#include "net/stream.h"

namespace convoy::ps {

inline constexpr std::size_t kMaxFrameBytes = std::size_t{256} << 20;

constexpr std::size_t padded_size(std::size_t bytes) { return (bytes + 7) / 8 * 8; }

class Writer {
 public:
  /// Appends to what the frame holds.
  explicit Writer(net::Frame& frame) : frame_(&frame) {}

  template <typename T>
  Writer& integer(T value) {
    *reinterpret_cast<std::int64_t*>(extend(8)) = static_cast<std::int64_t>(value);
    return *this;
  }
  Writer& real(double value) { return integer(std::bit_cast<std::int64_t>(value)); }
  Writer& text(std::string_view value) { return array<char>(value); }

  template <typename T>
  Writer& array(std::span<const T> values) {
    std::copy(values.begin(), values.end(), room_for<T>(values.size()));
    return *this;
  }

  /// An array to be filled, before the next field is added.
  template <typename T>
  T* room_for(std::size_t count) {
    return at<T>(reserve<T>(count));
  }

  /// Adds an array to be filled later, and returns its offset for `at`.
  template <typename T>
  std::size_t reserve(std::size_t count) {
    integer(count);
    const std::size_t bytes = padded_size(count * sizeof(T));
    char* start = extend(bytes);
    std::fill(start + count * sizeof(T), start + bytes, '\0');
    return frame_->size() - bytes;
  }
  template <typename T>
  [[nodiscard]] T* at(std::size_t offset) const {
    return reinterpret_cast<T*>(frame_->data() + offset);
  }

 private:
  char* extend(std::size_t bytes) {
    const std::size_t before = frame_->size();
    if (bytes > kMaxFrameBytes - before) {
      fail_invalid("a batch needs ", size_text(before + bytes), " on one server, and the limit is ",
                   size_text(kMaxFrameBytes), ". Use smaller batches or more servers");
    }
    frame_->resize(before + bytes);
    return frame_->data() + before;
  }

  net::Frame* frame_;
};

/// Throws where the message is not what its fields claim. Its results point into the frame.
class Reader {
 public:
  explicit Reader(const net::Frame& frame) : rest_(frame.view()) {}

  std::int64_t integer() { return *reinterpret_cast<const std::int64_t*>(take(8)); }
  std::int64_t integer(std::int64_t low, std::int64_t high) {
    const std::int64_t value = integer();
    if (value < low || value > high)
      fail_invalid("a message is malformed: ", value, " is not from ", low, " to ", high);
    return value;
  }
  template <typename Enum>
  Enum choice(Enum last) {
    return static_cast<Enum>(integer(0, static_cast<std::int64_t>(last)));
  }
  bool flag() { return integer(0, 1) != 0; }
  double real() { return std::bit_cast<double>(integer()); }
  std::string text() {
    const std::span<const char> letters = array<char>();
    return {letters.begin(), letters.end()};
  }

  template <typename T>
  std::span<const T> array() {
    const std::size_t count = integer(0, kMaxFrameBytes);
    return {reinterpret_cast<const T*>(take(padded_size(count * sizeof(T)))), count};
  }

  [[nodiscard]] bool is_at_end() const { return rest_.empty(); }
  void expect_end() const {
    if (!is_at_end()) fail_invalid("a message is malformed: it goes on after its last field");
  }

 private:
  const char* take(std::size_t bytes) {
    if (bytes > rest_.size()) fail_invalid("a message is malformed: it is cut short");
    const char* start = rest_.data();
    rest_.remove_prefix(bytes);
    return start;
  }

  std::string_view rest_;
};

}  // namespace convoy::ps
