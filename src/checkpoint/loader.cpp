#include "checkpoint/loader.h"

#include <future>

#include "base/error.h"
#include "base/interrupt.h"

namespace convoy::checkpoint {
namespace {

constexpr Duration kPatienceWithStorage = 2s;

/// Whether storage has a later checkpoint than `id`. A restart from memory must not need storage,
/// so one that fails or is slow has none.
bool has_later_checkpoint(const Directory& directory, const Id& id, const Notes& notes) {
  const TimePoint deadline = Clock::now() + kPatienceWithStorage;
  std::packaged_task<std::vector<Id>()> listing([directory, deadline] {
    const InterruptScope scope([deadline] {
      if (Clock::now() > deadline) fail(ErrorKind::kTimeout, "it does not answer");
    });
    return directory.list().committed();
  });
  std::future<std::vector<Id>> listed = listing.get_future();
  std::thread(std::move(listing)).detach();  // A hung file system cannot be interrupted.
  try {
    if (listed.wait_until(deadline) != std::future_status::ready)
      fail(ErrorKind::kTimeout, "it does not answer");
    const std::vector<Id> committed = listed.get();
    return !committed.empty() && committed[0] > id;
  } catch (const Error& error) {
    notes(concat("warning: resuming without a look at ", directory.url(), ": ", error.what()));
    return false;
  }
}

std::optional<Loaded> load_from_memory(Peers& peers, const Directory& directory,
                                       const LoadOptions& options, const SnapshotSurvey& survey,
                                       const Stage& stage) {
  const std::optional<Id> id = survey.newest_whole();
  if (!id) return std::nullopt;
  const std::string is_overtaken = peers.together([&] {
    const bool asks = peers.rank() == 0 && !options.step;
    return asks && has_later_checkpoint(directory, *id, options.notes) ? "yes" : "";
  })[0];
  if (!is_overtaken.empty()) return std::nullopt;
  const std::vector<RemotePart> remote = survey.exchange_remote_parts(peers);
  std::optional<Reading> reading;
  std::function<void()> apply;
  try {
    peers.together([&] {
      apply = stage(reading.emplace(survey.local_parts(*id), remote));
      return "";
    });
  } catch (const Damage& damage) {
    if (peers.rank() == 0)
      options.notes(
          concat("warning: passing over the snapshot of step ", id->step, ": ", damage.what()));
    return std::nullopt;
  }
  apply();
  return Loaded{id, true, survey.needs_a_mirror()};
}

/// The ranks that see the directory divide its parts among themselves.
void open_shared(std::optional<Reading>& reading, Peers& peers, const Directory& directory,
                 const Id& id, const LoadOptions& options) {
  const std::vector<std::string> sees = peers.together([&] {
    return peers.rank() == 0 ||
                   directory.storage().stat(directory.path_of(id.name(), kManifestName))
               ? "yes"
               : "";
  });
  const auto readers = std::ranges::count(sees, "yes");
  std::vector<Image> parts;
  peers.together([&] {
    if (sees[peers.rank()].empty()) return "";
    const Reading stored(directory, id);
    for (auto part = std::count(sees.begin(), sees.begin() + peers.rank(), "yes");
         std::cmp_less(part, stored.manifest().file_count()); part += readers)
      parts.push_back(stored.read_file(part));
    // The manifest travels in the label of the first part.
    if (peers.rank() == 0) parts.at(0).label.values.state = encode_manifest(stored.manifest());
    return "";
  });
  parts = options.share_parts(std::move(parts));
  reading.emplace(decode_manifest(parts.at(0).label.values.state), parts);
}

/// The newest first.
std::string list_candidates(const Directory& directory, const LoadOptions& options,
                            std::int64_t first_claim) {
  const Listing listing = directory.list();
  std::set<Id, std::greater<>> ids;
  for (const Id& id : listing.committed()) ids.insert(id);
  if (ids.empty() && directory.storage().is_local()) {
    const std::optional<fs::Entry> entry = directory.storage().stat(directory.url());
    if (entry && !entry->is_directory)
      fail_invalid(directory.url(), " is a file, not a directory of checkpoints");
  }
  if (ids.empty() && !listing.folders.empty() && !options.step && options.resume_from.empty()) {
    options.notes(concat(listing.folders.rbegin()->first.name(), " in ", directory.url(),
                         " was never finished, and there is no other checkpoint"));
  }
  std::vector<std::string> names;
  for (const Id& id : ids) {
    if (options.step.value_or(id.step) == id.step && id.claim >= first_claim)
      names.push_back(id.name());
  }
  if (options.step && names.empty()) {
    fail_invalid(directory.url(), " has no checkpoint of step ", *options.step);
  }
  return join(names, " ");
}

Loaded load_first_whole(Peers& peers, const Directory& directory, const LoadOptions& options,
                        const std::string& candidates, const SnapshotSurvey& survey,
                        const Stage& stage) {
  Loaded loaded;
  std::vector<std::string> damages;
  for (const std::string& name : split(candidates, ' ')) {
    const Id id = *Id::parse(name);
    std::optional<Reading> reading;
    std::function<void()> apply;
    try {
      if (options.share_parts) open_shared(reading, peers, directory, id, options);
      peers.together([&] {
        apply = stage(reading ? *reading : reading.emplace(directory, id, survey.local_parts(id)));
        return "";
      });
    } catch (const Damage& damage) {
      loaded.damaged.insert(id);
      damages.push_back(concat(name, ": ", damage.what()));
      if (peers.rank() == 0) {
        options.notes(concat("warning: passing over a damaged checkpoint in ", directory.url(),
                             ", ", damages.back()));
      }
      continue;
    }
    apply();
    loaded.id = id;
    loaded.from_memory = !options.share_parts && reading->is_from_memory();
    return loaded;
  }
  if (damages.empty()) return loaded;
  fail(ErrorKind::kSystem, "every checkpoint in ", directory.url(), " is damaged. Restore one, or ",
       "move them away to start afresh:\n  ", join(damages, "\n  "));
}

}  // namespace

Loaded load_newest(Peers& peers, const Directory& directory, const LoadOptions& options,
                   const Stage& stage) {
  const SnapshotSurvey survey(
      peers, directory.url(), [&] { return options.snapshots(false); }, options.step);
  if (auto loaded = load_from_memory(peers, directory, options, survey, stage)) return *loaded;
  if (!survey.is_empty()) {
    // The parts that the launchers are storing may together complete a checkpoint.
    peers.together([&] {
      options.snapshots(true);
      return "";
    });
  }
  std::optional<Origin> origin;
  if (!options.resume_from.empty() && !options.step) {
    origin = Origin::decode(peers.together([&] {
      return peers.rank() > 0
                 ? ""
                 : establish_origin(directory, options.resume_from, current_environment()).encode();
    })[0]);
  }
  const std::string candidates = peers.together([&] {
    return peers.rank() > 0 ? ""
                            : list_candidates(directory, options, origin ? origin->first_claim : 0);
  })[0];
  if (origin && candidates.empty()) {
    options.on_origin(origin->directory);
    Loaded loaded = load_first_whole(peers, Directory(origin->directory, current_environment()),
                                     options, origin->id.name(), survey, stage);
    loaded.origin = origin->directory;
    return loaded;
  }
  if (origin && peers.rank() == 0) {
    options.notes(concat("this run has already begun from ", options.resume_from,
                         ", and goes on from its own checkpoints. To go back again, delete ",
                         fs::join_path(directory.url(), kOriginName)));
  }
  return load_first_whole(peers, directory, options, candidates, survey, stage);
}

}  // namespace convoy::checkpoint
