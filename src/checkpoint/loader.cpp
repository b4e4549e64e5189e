#include "checkpoint/loader.h"

#include <algorithm>

#include "base/error.h"

namespace convoy::checkpoint {
namespace {

using Images = std::map<Id, std::vector<Image>>;

/// Returns the checkpoint that every rank has complete in memory. If there is none, the launchers
/// first store their snapshots, since those parts together may complete a checkpoint.
std::optional<Id> find_in_memory(Peers& peers, const Directory& directory,
                                 const LoadOptions& options, Images& images) {
  const std::vector<std::string> names = peers.together([&]() -> std::string {
    images = images_of(options.snapshots(false), directory.url());
    for (auto entry = images.rbegin(); entry != images.rend(); ++entry) {
      if (std::ssize(entry->second) == entry->second[0].label.world_size)
        return entry->first.name();
    }
    return images.empty() ? "" : "some";
  });
  const bool alike = std::ranges::count(names, names[0]) == peers.size();
  if (alike && names[0] != "some") return Id::parse(names[0]);
  peers.together([&] {
    options.snapshots(true);
    return "";
  });
  return std::nullopt;
}

/// The newest first.
std::string list_candidates(const Directory& directory, const LoadOptions& options,
                            const std::optional<Id>& in_memory) {
  const Listing listing = directory.list();
  std::set<Id, std::greater<>> ids;
  for (const Id& id : listing.committed()) ids.insert(id);
  if (in_memory) ids.insert(*in_memory);
  if (ids.empty() && directory.storage().is_local()) {
    const std::optional<fs::Entry> entry = directory.storage().stat(directory.url());
    if (entry && !entry->is_directory)
      fail_invalid(directory.url(), " is a file, not a directory of checkpoints");
  }
  if (ids.empty() && !listing.folders.empty() && !options.step) {
    options.notes(concat(listing.folders.rbegin()->first.name(), " in ", directory.url(),
                         " was never finished, and there is no other checkpoint"));
  }
  std::vector<std::string> names;
  for (const Id& id : ids) {
    if (options.step.value_or(id.step) == id.step) names.push_back(id.name());
  }
  if (options.step && names.empty()) {
    fail_invalid(directory.url(), " has no checkpoint of step ", *options.step);
  }
  return join(names, " ");
}

}  // namespace

Images images_of(const std::vector<Snapshot>& snapshots, const std::string& directory) {
  Images images;
  for (const Snapshot& snapshot : snapshots) {
    std::optional<Image> image = snapshot.image();
    if (image && image->label.directory == directory)
      images[image->label.id].push_back(std::move(*image));
  }
  for (auto& [id, parts] : images) {
    std::ranges::sort(parts, {}, [](const Image& image) { return image.label.rank; });
  }
  return images;
}

Loaded load_newest(Peers& peers, const Directory& directory, const LoadOptions& options,
                   const Stage& stage) {
  Images images;
  const std::optional<Id> in_memory = find_in_memory(peers, directory, options, images);
  const std::string candidates = peers.together(
      [&] { return peers.rank() == 0 ? list_candidates(directory, options, in_memory) : ""; })[0];

  Loaded loaded;
  std::vector<std::string> damages;
  for (const std::string& name : split(candidates, ' ')) {
    const Id id = *Id::parse(name);
    std::optional<Reading> reading;
    std::function<void()> apply;
    try {
      peers.together([&] {
        id == in_memory ? reading.emplace(images[id]) : reading.emplace(directory, id, images[id]);
        apply = stage(*reading);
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
    loaded.from_memory = reading->is_from_memory();
    return loaded;
  }
  if (damages.empty()) return loaded;
  fail(ErrorKind::kSystem, "every checkpoint in ", directory.url(), " is damaged. Restore one, or ",
       "move them away to start afresh:\n  ", join(damages, "\n  "));
}

}  // namespace convoy::checkpoint
