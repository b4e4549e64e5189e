#include "collective/segment.h"

#include <sys/mman.h>
#include <unistd.h>

#include <memory>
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
  // Huge pages need an aligned address, so the file is mapped inside a larger reservation.
  std::size_t room = bytes + kHugePage;
  void* const reserved = ::mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserved == MAP_FAILED) fail_errno("cannot map ", bytes, " bytes of shared memory");
  reserved_ = reserved;
  void* aligned = reserved;
  std::align(kHugePage, bytes, aligned, room);
  if (::mmap(aligned, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0) ==
      MAP_FAILED) {
    ::munmap(reserved, bytes + kHugePage);
    fail_errno("cannot map ", bytes, " bytes of shared memory");
  }
  data_ = static_cast<std::byte*>(aligned);
}

void Segment::use_huge_pages(std::byte* start, std::size_t bytes) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1. Where it fails, pages stay small.
  const std::size_t whole = bytes / kHugePage * kHugePage;
  // MADV_COLLAPSE skips ranges that have no page at all, so read each range to create one.
  for (std::size_t at = 0; at < whole; at += kHugePage) {
    [[maybe_unused]] const std::byte ignored = *static_cast<volatile std::byte*>(start + at);
  }
  if (whole > 0) ::madvise(start, whole, kCollapse);
}

Segment::Segment(Segment&& other) noexcept
    : reserved_(std::exchange(other.reserved_, nullptr)),
      data_(other.data_),
      bytes_(other.bytes_) {}

Segment::~Segment() {
  if (reserved_ != nullptr) ::munmap(reserved_, bytes_ + kHugePage);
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
