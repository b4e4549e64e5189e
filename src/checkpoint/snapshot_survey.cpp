#include "checkpoint/snapshot_survey.h"

#include <algorithm>
#include <ranges>

#include "base/wire.h"
#include "checkpoint/header.h"
#include "checkpoint/snapshot_requests.h"

namespace convoy::checkpoint {

SnapshotSurvey::SnapshotSurvey(Peers& peers, const std::string& directory,
                               const std::function<LentSnapshots()>& borrow,
                               std::optional<std::int64_t> step) {
  const std::vector<std::string> offers = peers.together([&] {
    const LentSnapshots lent = borrow();
    token_ = lent.token;
    WireWriter out;
    out.text(lent.server.host).integer(lent.server.port);
    out.text(lent.passed_over ? lent.passed_over->name() : "");
    for (const Snapshot& snapshot : lent.snapshots) {
      std::optional<Image> image = snapshot.image();
      if (!image || image->label.directory != directory) continue;
      const Label& label = images_.emplace_back(std::move(*image)).label;
      out.flag(true).text(label.id.name()).integer(label.generation).integer(label.world_size);
      out.flag(label.is_checkpoint).integer(label.rank).flag(snapshot.is_mirror());
      out.flag(snapshot.is_stored());
    }
    return out.flag(false).bytes();
  });

  struct Found {
    std::int64_t world_size = 0;
    bool is_checkpoint = false;
    bool is_stored = false;
    std::map<int, Holders> holders;
  };
  std::map<Key, Found> all;
  std::optional<Id> passed_over;
  for (int rank = 0; rank < peers.size(); ++rank) {
    WireReader in(offers[rank]);
    servers_.push_back({in.text(), static_cast<int>(in.integer())});
    passed_over = std::max(passed_over, Id::parse(in.text()));
    while (in.flag()) {
      const Key key{Id::parse(in.text()).value(), in.integer()};
      highest_claim_ = std::max(highest_claim_, key.first.claim);
      Found& found = all[key];
      found.world_size = in.integer();
      found.is_checkpoint = in.flag();
      Holders& holders = found.holders[static_cast<int>(in.integer())];
      if (holders.ranks.empty() || holders.ranks.back() != rank) holders.ranks.push_back(rank);
      holders.has_original |= !in.flag();
      found.is_stored |= in.flag();
    }
  }
  if (!all.empty()) {
    const Found& newest = all.rbegin()->second;
    is_conclusive_ = newest.is_stored || std::ssize(newest.holders) == newest.world_size;
  }
  for (auto entry = all.rbegin(); entry != all.rend() && !chosen_; ++entry) {
    auto& [key, found] = *entry;
    const bool is_passed_over = !found.is_checkpoint && key.first <= passed_over;
    if (is_passed_over || std::ssize(found.holders) != found.world_size) continue;
    if (step.value_or(key.first.step) != key.first.step) continue;
    chosen_ = key;
    holders_ = std::move(found.holders);
  }
}

std::optional<Id> SnapshotSurvey::newest_whole() const {
  return chosen_ ? std::optional(chosen_->first) : std::nullopt;
}

bool SnapshotSurvey::needs_a_mirror() const {
  return std::ranges::any_of(holders_, [](const auto& part) { return !part.second.has_original; });
}

std::vector<Image> SnapshotSurvey::local_parts(const Id& id) const {
  std::vector<Image> parts;
  std::set<int> ranks;
  for (const Image& image : images_) {
    const bool is_of_other_generation =
        id == newest_whole() && image.label.generation != chosen_->second;
    if (image.label.id == id && !is_of_other_generation && ranks.insert(image.label.rank).second)
      parts.push_back(image);
  }
  return parts;
}

std::vector<RemotePart> SnapshotSurvey::exchange_remote_parts(Peers& peers) const {
  // Of the ranks that have a part, one tells all others what is in it.
  const auto describer_of = [&](int part) {
    const std::vector<int>& ranks = holders_.at(part).ranks;
    return std::ssize(ranks) == peers.size() ? -1 : ranks[part % ranks.size()];
  };
  const std::vector<std::string> descriptions = peers.together([&] {
    WireWriter out;
    for (const Image& image : local_parts(chosen_->first)) {
      if (describer_of(image.label.rank) != peers.rank()) continue;
      const std::string_view header = image.bytes().substr(0, decode_header(image.bytes()).size);
      out.flag(true).text(image.label.encode()).text(header);
    }
    return out.flag(false).bytes();
  });
  std::vector<RemotePart> parts;
  for (const std::string& description : descriptions) {
    for (WireReader in(description); in.flag();) {
      const Label label = Label::decode(in.text());
      const std::string header = in.text();
      const std::vector<int>& ranks = holders_.at(label.rank).ranks;
      if (std::ranges::count(ranks, peers.rank()) > 0) continue;
      // The readers are spread over the part's own node and its mirror.
      const net::Endpoint& server = servers_.at(ranks[peers.rank() % ranks.size()]);
      parts.push_back(
          {label, decode_header(header), std::bind_front(read_remote_part, server, token_, label)});
    }
  }
  return parts;
}

}  // namespace convoy::checkpoint
