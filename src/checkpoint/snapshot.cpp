#include "checkpoint/snapshot.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "base/wire.h"

namespace convoy::checkpoint {
namespace {

constexpr std::uint64_t kControlBytes = 4096;

// A launcher of another version recognises neither value, and leaves the memory alone.
constexpr std::uint64_t kSealed = 0x636f'6e76'6f79'0201;
constexpr std::uint64_t kStored = 0x636f'6e76'6f79'0202;

/// The first page of a snapshot's file.
struct Control {
  std::uint64_t state;
  LiveSnapshot::Stamp stamp;
  std::uint64_t is_mirror;
  // The launcher writes these two, in this order.
  Duration::rep next_mirror_time;
  std::uint64_t mirrored_serial;
};

Control& control_in(const Memory& memory) { return *reinterpret_cast<Control*>(memory.get()); }
std::atomic_ref<std::uint64_t> state_in(const Memory& memory) {
  return std::atomic_ref(control_in(memory).state);
}
bool is_sealed(std::uint64_t state) { return state == kSealed || state == kStored; }

}  // namespace

Label Label::decode(std::string_view bytes) {
  WireReader in(bytes);
  const auto number = [&] { return static_cast<int>(in.integer()); };
  return {
      in.text(), in.text(),    {in.integer(), in.integer(), in.integer()}, number(),     number(),
      number(),  in.integer(), {in.text(), in.text(), in.text()},          in.integer(), in.flag()};
}

std::string Label::encode() const {
  WireWriter out;
  out.text(directory).text(run).integer(id.claim).integer(id.sequence).integer(id.step);
  out.integer(rank).integer(world_size).integer(keep).integer(time);
  out.text(values.state).text(values.own).text(values.position);
  return out.integer(generation).flag(is_checkpoint).bytes();
}

Snapshot::Snapshot() : file_(::memfd_create("convoy-snapshot", MFD_CLOEXEC)) {}

Snapshot::Snapshot(Fd file) : file_(std::move(file)) {
  struct stat facts{};
  if (::fstat(file_.get(), &facts) != 0 || std::cmp_less_equal(facts.st_size, kControlBytes))
    return;
  memory_ = map_file(file_.get(), facts.st_size, Mapping::kShared);
  capacity_ = facts.st_size - kControlBytes;
}

bool Snapshot::reserve(std::uint64_t bytes) {
  if (bytes <= capacity_) return true;
  const std::uint64_t total = kControlBytes + bytes;
  rlimit limit{};  // It covers a memfd too, and going past it raises SIGXFSZ.
  if (!file_ || ::getrlimit(RLIMIT_FSIZE, &limit) != 0 || total > limit.rlim_cur) return false;
  if (TEMP_FAILURE_RETRY(::fallocate(file_.get(), 0, 0, static_cast<off_t>(total))) != 0)
    return false;
  try {
    memory_ = map_file(file_.get(), total, Mapping::kShared);
  } catch (const Error&) {
    return false;
  }
  capacity_ = bytes;
  // In steps, since each call keeps the other threads from mapping memory.
  constexpr std::uint64_t kStep = std::uint64_t{2} << 20;
  for (std::uint64_t at = 0; at < total; at += kStep) {
    populate(memory_.get() + at, std::min(kStep, total - at), true);
  }
  return true;
}

void Snapshot::release() {
  memory_.reset();
  capacity_ = 0;
  [[maybe_unused]] const int ignored = ::ftruncate(file_.get(), 0);
}

std::byte* Snapshot::begin_filling() {
  state_in(memory_) = 0;
  ++control_in(memory_).stamp.serial;
  return memory_.get() + kControlBytes;
}

void Snapshot::seal(std::int64_t step, std::uint64_t part_size, const std::string& encoded_label) {
  std::memcpy(memory_.get() + kControlBytes + part_size, encoded_label.data(),
              encoded_label.size());
  LiveSnapshot::Stamp& stamp = control_in(memory_).stamp;
  stamp = {stamp.serial, step, part_size, encoded_label.size()};
  state_in(memory_) = kSealed;
}

void Snapshot::mark_stored() { state_in(memory_) = kStored; }
void Snapshot::mark_as_mirror() { control_in(memory_).is_mirror = 1; }

bool Snapshot::is_stored() const { return memory_ && state_in(memory_) == kStored; }
bool Snapshot::is_mirror() const { return memory_ && control_in(memory_).is_mirror != 0; }

std::optional<TimePoint> Snapshot::next_mirror_time() const {
  if (!memory_) return TimePoint();
  Control& control = control_in(memory_);
  if (std::atomic_ref(control.mirrored_serial) != control.stamp.serial) return std::nullopt;
  return TimePoint(Duration(control.next_mirror_time));
}

std::optional<Image> Snapshot::image() const {
  if (!memory_ || !is_sealed(state_in(memory_))) return std::nullopt;
  const LiveSnapshot::Stamp stamp = control_in(memory_).stamp;
  if (stamp.part_size > capacity_ || stamp.label_size > capacity_ - stamp.part_size)
    return std::nullopt;
  const Memory part(memory_, memory_.get() + kControlBytes);
  const std::string_view label(reinterpret_cast<const char*>(part.get()) + stamp.part_size,
                               stamp.label_size);
  return Image{Label::decode(label), part, stamp.part_size};
}

std::optional<LiveSnapshot::Stamp> LiveSnapshot::stamp() const {
  Control control{};
  if (::pread(file_.get(), &control, sizeof control, 0) != sizeof control) return std::nullopt;
  return is_sealed(control.state) ? std::optional(control.stamp) : std::nullopt;
}

bool LiveSnapshot::read(std::uint64_t offset, std::span<char> out) const {
  return ::pread(file_.get(), out.data(), out.size(), static_cast<off_t>(kControlBytes + offset)) ==
         std::ssize(out);
}

void LiveSnapshot::mark_mirrored(std::uint64_t serial, TimePoint next_time) const {
  const auto write = [&](auto value, off_t offset) {
    [[maybe_unused]] const auto ignored = ::pwrite(file_.get(), &value, sizeof value, offset);
  };
  write(next_time.time_since_epoch().count(), offsetof(Control, next_mirror_time));
  write(serial, offsetof(Control, mirrored_serial));
}

}  // namespace convoy::checkpoint
