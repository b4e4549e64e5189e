#include "checkpoint/retention.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/finite.h"
#include "checkpoint/reading.h"

namespace convoy::checkpoint {
namespace {

bool is_finite_in(const Reading& reading, const Piece& piece) {
  if (reading.manifest().version > 1) return piece.is_finite;
  const Memory memory = reading.fetch({{piece.name, piece.box}})[0];  // Format 1 does not say.
  return is_finite(piece.dtype, {reinterpret_cast<const char*>(memory.get()), piece.bytes()});
}

/// Those of `names` that the checkpoint has, and has finite on all ranks.
std::set<std::string> finite_among(const Reading& reading, const std::set<std::string>& names) {
  std::set<std::string> finite;
  std::set<std::string> others;
  for (const Part& part : reading.manifest().parts) {
    for (const Piece& piece : part.pieces) {
      const std::string name = lasting_name(piece.name);
      if (names.contains(name)) (is_finite_in(reading, piece) ? finite : others).insert(name);
    }
  }
  std::erase_if(finite, [&](const std::string& name) { return others.contains(name); });
  return finite;
}

}  // namespace

std::string lasting_name(const std::string& tensor) {
  std::string name = tensor.substr(0, tensor.find('@'));
  for (const char* level :
       {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "module"})
    name = replace_all(name, concat('.', level, '.'), ".");
  return name;
}

std::vector<Id> surplus(const Listing& listing, const Id& good, int keep,
                        const std::set<Id>& damaged) {
  std::vector<Id> ids;
  int kept = 1;
  for (auto folder = listing.folders.rbegin(); folder != listing.folders.rend(); ++folder) {
    const auto& [id, files] = *folder;
    if (id >= good || listing.linked.contains(id)) continue;
    if (listing.is_committed(id) && kept < keep) {
      if (!damaged.contains(id)) ++kept;
    } else if (files.empty() || std::ranges::any_of(files, is_checkpoint_file)) {
      ids.push_back(id);
    }
  }
  return ids;
}

Retention plan_retention(const Directory& directory, const Listing& listing, const Id& good,
                         const Manifest& newest, int keep, const std::set<Id>& damaged) {
  Retention retention{surplus(listing, good, keep, damaged)};
  std::set<std::string> sought;
  for (const Part& part : newest.parts) {
    for (const Piece& piece : part.pieces) {
      if (!piece.is_finite) sought.insert(lasting_name(piece.name));
    }
  }
  for (const Id& id : listing.committed()) {
    if (sought.empty()) break;
    if (id >= good || damaged.contains(id)) continue;
    try {
      for (const std::string& name : finite_among(Reading(directory, id), sought)) {
        retention.not_finite[name] = id;
        sought.erase(name);
        std::erase(retention.to_delete, id);
      }
    } catch (const Damage&) {  // NOLINT(bugprone-empty-catch): nobody could go back to it.
    }
  }
  for (const std::string& name : sought) retention.not_finite[name] = std::nullopt;
  return retention;
}

}  // namespace convoy::checkpoint
