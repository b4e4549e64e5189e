#include "base/fd.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/interrupt.h"

namespace convoy {

void Fd::reset(int fd) {
  if (fd_ >= 0) {
    const int saved = errno;
    ::close(fd_);
    errno = saved;
  }
  fd_ = fd;
}

Pipe make_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail_errno("cannot create a pipe");
  return {Fd(ends[0]), Fd(ends[1])};
}

void set_nonblocking(int fd) { ::fcntl(fd, F_SETFL, ::fcntl(fd, F_GETFL) | O_NONBLOCK); }

bool wait_readable(int fd, TimePoint deadline) {
  while (true) {
    const Duration left = std::clamp(deadline - Clock::now(), Duration::zero(), kWaitSlice);
    pollfd entry{.fd = fd, .events = POLLIN, .revents = 0};
    const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(left);
    if (::poll(&entry, 1, static_cast<int>(timeout.count())) > 0) return true;
    if (left == Duration::zero()) return false;
    check_interrupt();
  }
}

bool is_readable(int fd) {
  pollfd source{.fd = fd, .events = POLLIN, .revents = 0};
  return ::poll(&source, 1, 0) > 0;
}

bool write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(fd, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno == EAGAIN) {  // Another process made a shared descriptor non-blocking.
      pollfd entry{.fd = fd, .events = POLLOUT, .revents = 0};
      ::poll(&entry, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

std::optional<std::string> read_file(const std::string& path, std::size_t limit) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return std::nullopt;
  std::string content;
  std::array<char, 4096> block{};
  while (content.size() < limit) {
    const ssize_t got =
        ::read(file.get(), block.data(), std::min(block.size(), limit - content.size()));
    if (got == 0) break;
    if (got < 0 && errno != EINTR) return std::nullopt;
    if (got > 0) content.append(block.data(), static_cast<std::size_t>(got));
  }
  return content;
}

}  // namespace convoy
