#include "ps/saves.h"

#include "base/system.h"
#include "checkpoint/claim.h"
#include "checkpoint/json.h"

namespace convoy::ps {
namespace {

using checkpoint::Damage;
using checkpoint::Id;
using checkpoint::Json;

constexpr int kTablesFormat = 1;
constexpr const char* kFormatKey = "convoy.tables";
/// The storage's own operations have the deadlines that matter.
constexpr Duration kStorageTimeout = 6h;

/// In the form of any checkpoint's state, which `convoy checkpoint show` reads.
std::string encode_lineage(const std::string& parent) {
  return checkpoint::text_of({{"dict", Json::array({Json::array({kFormatKey, kTablesFormat}),
                                                    Json::array({"parent", parent})})}});
}

std::optional<Id> parent_in(const checkpoint::Manifest& manifest, const std::string& path) {
  return checkpoint::read_json(manifest.state, "the state", [&](const Json& state) {
    const Json& pairs = state.at("dict");
    if (pairs.empty() || pairs.at(0).at(0) != kFormatKey)
      fail(ErrorKind::kMismatch, path, " is a checkpoint, but not one of tables");
    if (const auto format = checkpoint::integer_of(pairs.at(0).at(1)); format != kTablesFormat) {
      fail(ErrorKind::kMismatch, path, " has tables of format ", format, ", and this build reads ",
           kTablesFormat, ". Install a later Convoy");
    }
    const std::string name = pairs.at(1).at(1);
    if (!name.empty() && !Id::parse(name)) throw Damage("the name of its parent is malformed");
    return Id::parse(name);
  });
}

}  // namespace

Saves::Saves(Links& links, const std::string& url)
    : links_(links), directory_(url, current_environment()) {}

std::vector<Id> Saves::chain_of(Id id) const {
  std::vector<Id> chain;
  for (std::optional next = id; next;) {
    if (!chain.empty() && *next >= chain.front()) throw Damage("a save builds on a later one");
    chain.insert(chain.begin(), *next);
    const std::string path = fs::join_path(directory_.url(), next->name());
    try {
      next = parent_in(directory_.read_manifest(*next), path);
    } catch (const Damage& damage) {
      throw Damage(concat(path, ": ", damage.what()));
    }
  }
  return chain;
}

void Saves::check_kind(const Id& id) const {
  try {
    parent_in(directory_.read_manifest(id), fs::join_path(directory_.url(), id.name()));
  } catch (const Damage&) {  // NOLINT(bugprone-empty-catch): it is of no use to anyone.
  }
}

/// Empty where a full save is needed, or is hardly larger.
std::string Saves::choose_parent(const checkpoint::Listing& listing) {
  std::set<std::string> bases;
  std::int64_t rows = 0;
  std::int64_t unsaved = 0;
  for (Reader reply : links_.ask_all(Op::kStatus)) {
    bases.insert(reply.text());
    rows += reply.integer();
    unsaved += reply.integer();
  }
  if (bases.size() > 1 || 2 * unsaved > rows) return "";
  for (const Id& id : listing.committed()) {
    if (fs::join_path(directory_.url(), id.name()) != *bases.begin()) continue;
    try {
      return chain_of(id).size() < kMaxChain ? id.name() : "";
    } catch (const Damage&) {
      return "";
    }
  }
  return "";
}

Saves::Saved Saves::save(std::int64_t step, bool incremental, const Retention& retention) {
  if (step < 0) fail_invalid("a save's step must be 0 or more, not ", step);
  if (const std::vector<Id> ids = directory_.list().committed(); !ids.empty()) check_kind(ids[0]);
  const Environment environment = current_environment();
  const checkpoint::Claim claim(
      directory_,
      checkpoint::Holder::self(lookup(environment, "CONVOY_RUN_ID").value_or(""),
                               lookup_integer(environment, "CONVOY_GENERATION").value_or(0)),
      notify);
  Saved saved{.id = {claim.number(), 1, step}};
  const std::string name = saved.id.name();
  const std::string parent = incremental ? choose_parent(directory_.list()) : "";
  try {
    const auto fill = [&](Writer out) { out.text(directory_.url()).text(name).text(parent); };
    std::vector<checkpoint::Manifest> receipts;
    receipts.reserve(links_.size());
    for (Reader reply : links_.ask_all(Op::kSave, fill, kStorageTimeout)) {
      receipts.push_back(checkpoint::decode_manifest(reply.text()));
      saved.rows += reply.integer();
    }
    checkpoint::Listing listing = directory_.list();
    check_claim(directory_, listing, claim.number());
    for (int server = 0; std::cmp_less(server, links_.size()); ++server) {
      if (listing.folders[saved.id].contains(checkpoint::part_name(server))) continue;
      fail(ErrorKind::kSystem, "server ", server,
           " wrote its part, but this node does not see it. ",
           "Servers and trainers need the same directory, on shared storage");
    }
    checkpoint::Manifest manifest = merge_receipts(std::move(receipts));
    manifest.state = encode_lineage(parent);
    const std::string path = directory_.path_of(name, checkpoint::kManifestName);
    if (!directory_.storage().publish(path, encode_manifest(manifest)))
      fail(ErrorKind::kSystem, path, " was written by another job");
  } catch (const Error& error) {
    // On a full disk, these parts would take the room that the next save needs.
    if (directory_.storage().is_local() && error.kind() == ErrorKind::kSystem) {
      const checkpoint::Listing listing = directory_.list();
      if (listing.folders.contains(saved.id) && !listing.is_committed(saved.id))
        directory_.erase(listing, {saved.id});
    }
    fail(error.kind(), "the tables of step ", step, " were not stored: ", error.what());
  }
  try {
    prune(saved.id, retention);
  } catch (const Error& error) {
    notify(concat("warning: old saves of the tables stay for now: ", error.what()));
  }
  return saved;
}

void Saves::prune(const Id& newest, const Retention& retention) const {
  const checkpoint::Listing listing = directory_.list();
  std::set<Id> needed;
  for (const Id& id : retention(listing.committed())) {
    if (needed.contains(id)) continue;
    const std::vector<Id> chain = chain_of(id);
    needed.insert(chain.begin(), chain.end());
  }
  std::vector<Id> surplus;
  for (const auto& [id, files] : listing.folders) {
    if (id >= newest || needed.contains(id)) continue;
    if (listing.is_committed(id)) check_kind(id);
    surplus.push_back(id);
  }
  directory_.erase(listing, surplus);
}

std::int64_t Saves::stage(const Id& id) {
  const std::vector<Id> chain = chain_of(id);
  const auto fill = [&](Writer out) {
    out.text(directory_.url());
    for (const Id& link : chain) out.text(link.name());
  };
  try {
    std::int64_t rows = 0;
    for (Reader reply : links_.ask_all(Op::kStage, fill, kStorageTimeout)) rows += reply.integer();
    return rows;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kPeerLost && error.kind() != ErrorKind::kTimeout) adopt(false);
    throw;
  }
}

void Saves::adopt(bool wanted) {
  links_.ask_all(Op::kAdopt, [&](Writer out) { out.integer(wanted); });
}

std::optional<Id> Saves::load_newest() {
  std::vector<std::string> damages;
  for (const Id& id : directory_.list().committed()) {
    try {
      stage(id);
    } catch (const Damage& damage) {
      damages.push_back(concat(id.name(), ": ", damage.what()));
      notify(concat("warning: passing over a damaged save in ", directory_.url(), ", ",
                    damages.back()));
      continue;
    }
    adopt();
    return id;
  }
  if (damages.empty()) return std::nullopt;
  fail(ErrorKind::kSystem, "every save in ", directory_.url(), " is damaged:\n  ",
       join(damages, "\n  "));
}

}  // namespace convoy::ps
