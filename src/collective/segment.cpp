#include "collective/segment.h"

#include <sys/mman.h>
#include <unistd.h>

#include <thread>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/local_socket.h"

namespace convoy::collective {

void fail_peer_lost(int rank, const std::string& what_happened) {
  fail(ErrorKind::kPeerLost, "lost a peer: rank ", rank, ' ', what_happened,
       ". Its own output has the cause");
}

Segment::Segment(const Fd& file, std::size_t bytes) : bytes_(bytes) {
  void* address = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) fail_errno("cannot map ", bytes, " bytes of shared memory");
  ::madvise(address, bytes, MADV_HUGEPAGE);
  data_ = static_cast<std::byte*>(address);
}

Segment::Segment(Segment&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)), bytes_(other.bytes_) {}

Segment::~Segment() {
  if (data_ != nullptr) ::munmap(data_, bytes_);
}

SegmentSource::SegmentSource(const std::string& name, int member, std::vector<int> ranks,
                             TimePoint deadline)
    : member_(member), ranks_(std::move(ranks)), sockets_(ranks_.size()) {
  if (member == 0) {
    accept_members(name, deadline);
  } else {
    connect_to_first(name, deadline);
  }
}

void SegmentSource::accept_members(const std::string& name, TimePoint deadline) {
  const Fd listener = listen_local(name);
  const auto size = static_cast<std::int64_t>(ranks_.size());
  for (std::int64_t joined = 1; joined < size;) {
    if (!wait_readable(listener.get(), deadline)) {
      std::vector<int> absent;
      for (int member = 1; member < size; ++member) {
        if (!sockets_[member]) absent.push_back(ranks_[member]);
      }
      fail(ErrorKind::kTimeout, "rank ", join(absent, ", "), " did not join the group in time");
    }
    Fd socket = accept_local(listener.get());
    if (!socket || !wait_readable(socket.get(), deadline)) continue;
    const auto greeting = receive_local(socket.get());
    const std::int64_t member = greeting ? parse_integer(greeting->bytes).value_or(0) : 0;
    if (member <= 0 || member >= size) continue;
    if (sockets_[member]) {
      fail(ErrorKind::kMismatch, "two processes joined the group as rank ", ranks_[member]);
    }
    sockets_[member] = std::move(socket);
    ++joined;
  }
}

void SegmentSource::connect_to_first(const std::string& name, TimePoint deadline) {
  sockets_[0] = connect_local(name);
  while (!sockets_[0]) {
    if (Clock::now() > deadline) {
      fail(ErrorKind::kTimeout, "rank ", ranks_[0], " did not open the group in time");
    }
    check_interrupt();
    std::this_thread::sleep_for(500us);
    sockets_[0] = connect_local(name);
  }
  if (!send_local(sockets_[0].get(), std::to_string(member_))) {
    fail_peer_lost(ranks_[0], "ended while the group was forming");
  }
}

Segment SegmentSource::share(std::size_t bytes, TimePoint deadline) {
  if (member_ != 0) {
    if (!wait_readable(sockets_[0].get(), deadline)) {
      fail(ErrorKind::kTimeout, "rank ", ranks_[0], " did not hand out shared memory in time");
    }
    const auto message = receive_local(sockets_[0].get());
    if (!message) fail_peer_lost(ranks_[0], "ended before it handed out shared memory");
    if (message->descriptors.empty()) {
      fail(ErrorKind::kSystem, "cannot receive shared memory: too many open files (see ulimit -n)");
    }
    return {message->descriptors[0], bytes};
  }
  const Fd file(::memfd_create("convoy", MFD_CLOEXEC));
  if (!file || ::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    fail_errno("cannot create ", bytes, " bytes of shared memory");
  }
  for (std::size_t member = 1; member < sockets_.size(); ++member) {
    if (!send_local(sockets_[member].get(), "segment", {file.get()})) {
      fail_peer_lost(ranks_[member], "ended before it took its shared memory");
    }
  }
  return {file, bytes};
}

}  // namespace convoy::collective
