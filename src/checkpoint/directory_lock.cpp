#include "checkpoint/directory_lock.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "base/error.h"
#include "base/fd.h"
#include "base/interrupt.h"
#include "base/system.h"
#include "checkpoint/json.h"

namespace convoy::checkpoint {
namespace {

constexpr int kVersion = 1;
constexpr int kAttempts = 10;
constexpr std::size_t kMaxRecordBytes = std::size_t{64} << 10;
constexpr int kBeatsInALease = 3;
constexpr Duration kLongestBackOff = 1s;

std::string claim_file(std::int64_t number) { return concat(number, ".claim"); }
/// Its text changes at each of the holder's signs of life, and is 0 once the holder has let go.
std::string pulse_file(std::int64_t number) { return concat(number, ".pulse"); }

std::int64_t number_of(const std::string& file) {
  const std::int64_t number = parse_integer(file.substr(0, file.find('.'))).value_or(0);
  return number < INT64_MAX ? number : 0;
}

std::int64_t highest_claim(const Listing& listing) {
  std::int64_t highest = 0;
  for (const std::string& file : listing.claim_files) {
    if (file == claim_file(number_of(file))) highest = std::max(highest, number_of(file));
  }
  return highest;
}

/// The highest number that is in use. Checkpoints may have been copied here without their claims.
std::int64_t highest_number(const Listing& listing) {
  std::int64_t highest = listing.folders.empty() ? 0 : listing.folders.rbegin()->first.claim;
  for (const std::string& file : listing.claim_files) highest = std::max(highest, number_of(file));
  return highest;
}

/// When a process started, which tells it from a later one of the same id. Empty if it has ended.
std::string start_of(std::int64_t pid) {
  constexpr std::size_t kStartField = 19;
  const std::vector<std::string> fields = process_stat(pid);
  return fields.size() > kStartField && fields[0] != "Z" ? fields[kStartField] : "";
}

std::string encode(const Holder& holder) {
  return json_text({{"version", kVersion},
                    {"run", holder.run},
                    {"generation", holder.generation},
                    {"host", holder.host},
                    {"process_space", holder.process_space},
                    {"pid", holder.pid},
                    {"process_start", holder.process_start},
                    {"time", wall_microseconds()}});
}

std::optional<std::string> read_small(const Directory& directory, const std::string& file) {
  return fs::read_whole(directory.storage(), directory.path_of(kClaimsFolder, file),
                        kMaxRecordBytes);
}

/// Returns nothing if the claim's file is missing or damaged. No job holds such a claim.
std::optional<Holder> read_holder(const Directory& directory, std::int64_t number) {
  try {
    return read_json(read_small(directory, claim_file(number)).value_or(""), "a claim",
                     [](const Json& json) {
                       return Holder{json.at("run"),
                                     integer_of(json.at("generation")),
                                     json.at("host"),
                                     json.at("process_space"),
                                     integer_of(json.at("pid")),
                                     json.at("process_start")};
                     });
  } catch (const Damage&) {
    return std::nullopt;
  }
}

std::string describe(const Holder& holder) {
  return concat("process ", holder.pid, " on ", holder.host);
}

void pause_for(Duration duration) {
  for (const TimePoint end = Clock::now() + duration; Clock::now() < end;
       std::this_thread::sleep_for(kWaitSlice))
    check_interrupt();
}

/// Returns once the holder of claim `number` is known to be out of the way.
void wait_for_holder(const Directory& directory, std::int64_t number, const Holder& self,
                     const Notes& notes, Duration lease) {
  const std::optional<Holder> found = read_holder(directory, number);
  if (!found) return;
  const Holder& holder = *found;
  if (!self.run.empty() && holder.run == self.run && holder.generation != self.generation) {
    if (holder.generation < self.generation) return;
    fail(ErrorKind::kMismatch, "a later generation of this job saves into ", directory.url(),
         ", from ", describe(holder));
  }
  const bool near = holder.process_space == self.process_space;
  if (near && (holder.pid == self.pid || start_of(holder.pid) != holder.process_start)) return;

  const auto pulse = [&] {
    // NFS remembers for a while that a name was missing, unless its directory is opened anew.
    fs::Storage& storage = directory.storage();
    if (storage.is_local()) storage.list(directory.path_of(kClaimsFolder, ""), false);
    return parse_integer(read_small(directory, pulse_file(number)).value_or(""));
  };
  const std::optional<std::int64_t> first = pulse();
  if (first == 0) return;
  if (!near) {
    // The time in the pulse is by another machine's clock, which may be off by any amount. So only
    // a pulse that stays the same for a whole lease, by this machine's clock, shows a dead holder.
    notes(concat("waiting up to ", seconds_text(lease), " to see whether ", describe(holder),
                 " still saves into ", directory.url()));
    const TimePoint deadline = Clock::now() + lease;
    std::optional<std::int64_t> seen;
    for (bool is_last_look = false; !seen || seen == first; seen = pulse()) {
      if (is_last_look) return;
      pause_for(lease / 20);
      is_last_look = Clock::now() > deadline;
    }
    if (seen == 0) return;
  }
  fail(ErrorKind::kSystem, "another job saves into ", directory.url(), ", from ", describe(holder),
       ". Stop it, or choose another directory");
}

/// Where two jobs could both create one claim's file, each first leaves a file of its own name, and
/// then looks for a rival's. The later of two always sees the earlier. Returns whether this job is
/// the only one that has wanted `number` or a higher one, and no claim has followed `last`.
bool reserve(const Directory& directory, std::int64_t number, std::int64_t last) {
  fs::Storage& storage = directory.storage();
  const std::string own = concat(number, '.', random_hex(16), ".intent");
  fs::MemorySource empty("");
  storage.write(directory.path_of(kClaimsFolder, own), empty);
  return std::ranges::none_of(
      storage.list(directory.path_of(kClaimsFolder, ""), false), [&](const fs::Entry& file) {
        const std::int64_t other = number_of(file.path);
        return file.path == claim_file(other) ? other > last : file.path != own && other >= number;
      });
}

}  // namespace

Holder Holder::self(std::string run, std::int64_t generation) {
  struct stat space{};
  ::stat("/proc/self/ns/pid", &space);
  const std::string boot = read_file("/proc/sys/kernel/random/boot_id").value_or(random_hex(16));
  return {std::move(run), generation,          host_name(), concat(trim(boot), '/', space.st_ino),
          ::getpid(),     start_of(::getpid())};
}

DirectoryLock::DirectoryLock(Directory directory, const Holder& self, const Notes& notes,
                             Duration lease, std::int64_t least_number)
    : directory_(std::move(directory)) {
  fs::Storage& storage = directory_.storage();
  const bool is_exclusive = storage.publishes_exclusively(directory_.path_of(kClaimsFolder, ""));
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const Listing listing = directory_.list();
    const std::int64_t last = highest_claim(listing);
    if (last > 0) wait_for_holder(directory_, last, self, notes, lease);
    number_ = std::max(highest_number(listing) + 1, least_number);
    if (!is_exclusive && !reserve(directory_, number_, last)) {
      std::random_device device;  // Two rivals must not come back together.
      pause_for(kLongestBackOff * std::uniform_int_distribution(1, 100)(device) / 100);
      continue;
    }
    if (!storage.publish(directory_.path_of(kClaimsFolder, claim_file(number_)), encode(self)))
      continue;

    std::vector<std::string> old;
    old.reserve(listing.claim_files.size());
    for (const auto& file : listing.claim_files)
      old.push_back(directory_.path_of(kClaimsFolder, file));
    if (!old.empty()) storage.remove_files(old);
    refresher_ = std::thread([this, lease] { keep_alive(lease / kBeatsInALease); });
    return;
  }
  fail(ErrorKind::kSystem, "other jobs keep claiming ", directory_.url(),
       ". Choose another directory");
}

DirectoryLock::~DirectoryLock() {
  {
    const std::scoped_lock lock(mutex_);
    is_released_ = true;
  }
  released_.notify_one();
  refresher_.join();
}

void DirectoryLock::keep_alive(Duration interval) {
  for (bool released = false; !released;) {
    {
      std::unique_lock lock(mutex_);
      released = released_.wait_for(lock, interval, [&] { return is_released_; });
    }
    try {
      // A directory that the user has deleted is not made again.
      fs::Storage& storage = directory_.storage();
      if (storage.is_local() &&
          !storage.stat(directory_.path_of(kClaimsFolder, claim_file(number_))))
        continue;
      const std::string text = concat(released ? 0 : wall_microseconds());
      fs::MemorySource source(text);
      storage.write(directory_.path_of(kClaimsFolder, pulse_file(number_)), source);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next save reports the storage.
    }
  }
}

bool has_claim_file(const Directory& directory, std::int64_t number) {
  return directory.storage().stat(directory.path_of(kClaimsFolder, claim_file(number))).has_value();
}

void check_claim(const Directory& directory, const Listing& listing, std::int64_t number,
                 const std::string& run) {
  const std::int64_t highest = highest_claim(listing);
  if (highest == number) return;
  const std::optional<Holder> holder = highest > 0 ? read_holder(directory, highest) : std::nullopt;
  if (holder && !run.empty() && holder->run == run) return;
  fail(ErrorKind::kSystem, "this job may no longer save into ", directory.url(), ": ",
       holder && highest > number ? describe(*holder) + " has taken it over"
                                  : "its claim there was deleted");
}

}  // namespace convoy::checkpoint
