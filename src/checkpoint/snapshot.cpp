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
constexpr std::uint64_t kSealed = 0x636f'6e76'6f79'0101;
constexpr std::uint64_t kStored = 0x636f'6e76'6f79'0102;

}  // namespace

Label Label::decode(std::string_view bytes) {
  WireReader in(bytes);
  const auto number = [&] { return static_cast<int>(in.integer()); };
  return {in.text(), in.text(),    {in.integer(), in.integer(), in.integer()}, number(), number(),
          number(),  in.integer(), {in.text(), in.text(), in.text()}};
}

std::string Label::encode() const {
  WireWriter out;
  out.text(directory).text(run).integer(id.claim).integer(id.sequence).integer(id.step);
  out.integer(rank).integer(world_size).integer(keep).integer(time);
  return out.text(values.state).text(values.own).text(values.position).bytes();
}

struct Snapshot::Control {
  std::atomic<std::uint64_t> state;
  std::uint64_t part_size;
  std::uint64_t label_size;
};

Snapshot::Snapshot() : file_(::memfd_create("convoy-snapshot", MFD_CLOEXEC)) {}

Snapshot::Snapshot(Fd file) : file_(std::move(file)) {
  struct stat facts{};
  if (::fstat(file_.get(), &facts) != 0 || std::cmp_less_equal(facts.st_size, kControlBytes))
    return;
  memory_ = map_file(file_.get(), facts.st_size, Mapping::kShared);
  capacity_ = facts.st_size - kControlBytes;
}

Snapshot::Control& Snapshot::control() const { return *reinterpret_cast<Control*>(memory_.get()); }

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
  control().state = 0;
  return memory_.get() + kControlBytes;
}

void Snapshot::seal(std::uint64_t part_size, const std::string& encoded_label) {
  std::memcpy(memory_.get() + kControlBytes + part_size, encoded_label.data(),
              encoded_label.size());
  control().part_size = part_size;
  control().label_size = encoded_label.size();
  control().state = kSealed;
}

void Snapshot::mark_stored() { control().state = kStored; }

bool Snapshot::is_stored() const { return memory_ && control().state == kStored; }

std::optional<Image> Snapshot::image() const {
  if (!memory_ || (control().state != kSealed && control().state != kStored)) return std::nullopt;
  const std::uint64_t size = control().part_size;
  if (size > capacity_ || control().label_size > capacity_ - size) return std::nullopt;
  const Memory part(memory_, memory_.get() + kControlBytes);
  const std::string_view label(reinterpret_cast<const char*>(part.get()) + size,
                               control().label_size);
  return Image{Label::decode(label), part, size};
}

}  // namespace convoy::checkpoint
