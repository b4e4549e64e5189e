#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/clock.h"

namespace convoy {

/// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.release()) {}
  Fd& operator=(Fd&& other) noexcept {
    reset(other.release());
    return *this;
  }
  ~Fd() { reset(); }

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release() { return std::exchange(fd_, -1); }
  void reset(int fd = -1);

 private:
  int fd_ = -1;
};

struct Pipe {
  Fd read;
  Fd write;
};

/// Both ends close on exec.
Pipe make_pipe();
void set_nonblocking(int fd);

/// Whether `fd` has data or has ended before the deadline. The wait can be interrupted.
bool wait_readable(int fd, TimePoint deadline);

/// The same without waiting.
bool is_readable(int fd);

/// Blocks until all is written. Returns false, with errno set, where that fails.
bool write_all(int fd, std::string_view bytes);

/// Up to `limit` bytes from the start of a file. Returns nothing, with errno set, on failure.
std::optional<std::string> read_file(const std::string& path, std::size_t limit = 1 << 20);

}  // namespace convoy
