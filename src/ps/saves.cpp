#include "ps/saves.h"

#include "base/system.h"
#include "checkpoint/directory_lock.h"

namespace convoy::ps {
namespace {

using checkpoint::Damage;
using checkpoint::Id;

/// The storage's own operations have the deadlines that matter.
constexpr Duration kStorageTimeout = 6h;

}  // namespace

Saves::Saves(ServerConnections& links, const std::string& url)
    : links_(links), directory_(url, current_environment()) {}

void Saves::check_kind(const Id& id) const {
  try {
    lineage_of(directory_, id);
  } catch (const Damage&) {  // NOLINT(bugprone-empty-catch): it is of no use to anyone.
  }
}

/// Nothing where a full save is needed, or is hardly larger.
std::optional<Id> Saves::choose_parent(const checkpoint::Listing& listing) {
  std::set<std::string> bases;
  std::int64_t rows = 0;
  std::int64_t unsaved = 0;
  for (Reader reply : links_.ask_all(Op::kStatus)) {
    bases.insert(reply.text());
    rows += reply.integer();
    unsaved += reply.integer();
  }
  if (bases.size() > 1 || bases.begin()->empty() || 2 * unsaved > rows) return std::nullopt;
  for (const Id& id : listing.committed()) {
    try {
      if (lineage_of(directory_, id).stamp != *bases.begin()) continue;
      return chain_of(directory_, id).size() < kMaxChain ? std::optional(id) : std::nullopt;
    } catch (const Damage&) {
      break;
    }
  }
  return std::nullopt;
}

Saves::Saved Saves::save(std::int64_t step, bool incremental, const Retention& retention) {
  if (step < 0) fail_invalid("a save's step must be 0 or more, not ", step);
  if (const std::vector<Id> ids = directory_.list().committed(); !ids.empty()) check_kind(ids[0]);
  const Environment environment = current_environment();
  const checkpoint::DirectoryLock claim(
      directory_,
      checkpoint::Holder::self(lookup(environment, "CONVOY_RUN_ID").value_or(""),
                               lookup_integer(environment, "CONVOY_GENERATION").value_or(0)),
      notify);
  Saved saved{.id = {claim.number(), 1, step}};
  const std::string name = saved.id.name();
  const Lineage lineage{random_hex(32),
                        incremental ? choose_parent(directory_.list()) : std::nullopt};
  try {
    const std::string base = lineage.parent ? lineage_of(directory_, *lineage.parent).stamp : "";
    const auto fill = [&](Writer out) {
      out.text(directory_.url()).text(name).text(lineage.stamp).text(base);
    };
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
    manifest.state = lineage.encode();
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
    const std::vector<Id> chain = chain_of(directory_, id);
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

Saves::Staged Saves::stage(const Id& id, bool is_again) {
  const std::vector<Id> chain = chain_of(directory_, id);
  const std::string stamp = lineage_of(directory_, id).stamp;
  const auto fill = [&](Writer out) {
    out.text(directory_.url()).text(stamp).integer(is_again);
    for (const Id& link : chain) out.text(link.name());
  };
  try {
    Staged staged;
    for (Reader reply : links_.ask_all(Op::kStage, fill, kStorageTimeout)) {
      staged.rows += reply.integer();
      staged.unsaved_tables = reply.text();
      staged.undeclared_tables = reply.text();
    }
    return staged;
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
