#include "ps/saves.h"

#include <numeric>

#include "base/system.h"
#include "checkpoint/commit.h"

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

void Saves::claim() {
  if (const std::vector<Id> ids = directory_.list().committed(); !ids.empty()) check_kind(ids[0]);
  const Environment environment = current_environment();
  claim_.emplace(
      directory_,
      checkpoint::Holder::self(lookup(environment, "CONVOY_RUN_ID").value_or(""),
                               lookup_integer(environment, "CONVOY_GENERATION").value_or(0)),
      notify);
}

std::string Saves::choose_parent(Begun& save) {
  std::set<std::string> bases;
  std::int64_t rows = 0;
  std::int64_t unsaved = 0;
  for (Reader reply : links_.ask_all(Op::kStatus)) {
    bases.insert(reply.text());
    rows += reply.integer();
    unsaved += reply.integer();
  }
  std::string base = *bases.begin();
  if (bases.size() > 1 || base.empty() || 2 * unsaved > rows) return "";
  std::optional<Id> parent;
  std::size_t length = 0;
  if (last_) {
    if (last_->lineage.stamp == base) parent = last_->id;
    length = last_->chain_length;
  } else {
    try {
      parent = save_with_stamp(directory_, base);
      if (parent) length = chain_of(directory_, *parent).size();
    } catch (const Damage&) {
      return "";
    }
  }
  if (!parent || length >= kMaxChain) return "";
  save.lineage.parent = parent;
  save.chain_length = length + 1;
  return base;
}

Saves::Begun Saves::begin(std::int64_t step, bool incremental) {
  if (step < 0) fail_invalid("a save's step must be 0 or more, not ", step);
  if (!claim_) claim();
  Begun save{.id = {claim_->number(), ++sequence_, step}, .lineage = {random_hex(32)}};
  std::string base = incremental && !std::exchange(must_be_full_, true) ? choose_parent(save) : "";
  const auto fill = [&](Writer out) { out.text(save.lineage.stamp).text(base); };
  std::vector<Reader> replies;
  try {
    replies = links_.ask_all(Op::kBeginSave, fill, kStorageTimeout);
  } catch (const Error& error) {
    // A server has been replaced since it named its base, or another client has saved.
    if (error.kind() != ErrorKind::kMismatch || base.empty()) throw;
    base.clear();
    save.lineage.parent.reset();
    save.chain_length = 1;
    replies = links_.ask_all(Op::kBeginSave, fill, kStorageTimeout);
  }
  for (Reader& reply : replies) {
    save.files.push_back(static_cast<int>(reply.integer(1, checkpoint::kMaxParts)));
    save.rows += reply.integer();
  }
  return save;
}

void Saves::write_and_commit(const Begun& save) {
  const int files = std::accumulate(save.files.begin(), save.files.end(), 0);
  if (files > checkpoint::kMaxParts)
    fail_invalid("they need ", files, " files, and the limit is ", checkpoint::kMaxParts);
  ClientOptions options = links_.options();
  options.trainers = options.rank = 0;
  ServerConnections writers(options);
  writers.begin();
  for (int server = 0, first = 0; first < files; first += save.files[server++]) {
    Writer out = writers.request(server, Op::kWriteSave).text(directory_.url());
    out.text(save.id.name()).text(save.lineage.stamp).integer(first).integer(files);
  }
  writers.exchange(kStorageTimeout);
  std::vector<checkpoint::Manifest> receipts;
  receipts.reserve(writers.size());
  for (std::size_t server = 0; server < writers.size(); ++server)
    receipts.push_back(checkpoint::decode_manifest(writers.reply(server).text()));
  writers.close();

  checkpoint::Listing listing = directory_.list();
  check_claim(directory_, listing, save.id.claim);
  for (std::size_t server = 0; server < receipts.size(); ++server) {
    for (const checkpoint::Part& part : receipts[server].parts) {
      if (listing.folders[save.id].contains(checkpoint::part_name(part.rank))) continue;
      fail(ErrorKind::kSystem, "server ", server, " wrote its part, but this node does not see ",
           "it. Servers and trainers need the same directory, on shared storage");
    }
  }
  if (save.lineage.parent) chain_of(directory_, *save.lineage.parent);
  checkpoint::Manifest manifest = merge_receipts(std::move(receipts));
  manifest.state = save.lineage.encode();
  const std::string path = directory_.path_of(save.id.name(), checkpoint::kManifestName);
  if (!directory_.storage().publish(path, encode_manifest(manifest)))
    fail(ErrorKind::kSystem, path, " was written by another job");
}

void Saves::store(const Begun& save, const Retention& retention) {
  try {
    write_and_commit(save);
  } catch (const Error& error) {
    // On a full disk, these parts would take the room that the next save needs.
    if (directory_.storage().is_local() && error.kind() == ErrorKind::kSystem)
      take_back(directory_, save.id, notify);
    fail(error.kind(), "the tables of step ", save.id.step, " were not stored: ", error.what());
  }
  last_ = save;
  must_be_full_ = false;
  try {
    prune(save.id, retention);
  } catch (const Error& error) {
    notify(concat("warning: old saves of the tables stay for now: ", error.what()));
  }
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
    if (error.kind() != ErrorKind::kPeerLost && error.kind() != ErrorKind::kTimeout)
      adopt(Adoption::kDrop);
    throw;
  }
}

void Saves::adopt(Adoption adoption) {
  links_.ask_all(Op::kAdopt, [&](Writer out) { out.integer(adoption); }, kStorageTimeout);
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
    adopt(Adoption::kResume);
    return id;
  }
  if (damages.empty()) return std::nullopt;
  fail(ErrorKind::kSystem, "every save in ", directory_.url(), " is damaged:\n  ",
       join(damages, "\n  "));
}

}  // namespace convoy::ps
