#include "ps/router.h"

#include "ps/kernels.h"
#include "ps/table.h"

namespace convoy::ps {

void Router::route(std::span<const Keys> lists) {
  set_.index(lists);
  const Keys unique = set_.unique();
  for (std::vector<Key>& share : shares_) share.clear();
  owners_.resize(unique.size());
  rows_.resize(unique.size());
  for (std::size_t i = 0; i < unique.size(); ++i) {
    owners_[i] = server_of(unique[i], shares_.size());
    shares_[owners_[i]].push_back(unique[i]);
  }
}

void Router::pull(const Spec& spec, Keys keys, Columns columns, bool create, float* out) {
  route({&keys, 1});
  links_.begin();
  for (std::size_t server = 0; server < shares_.size(); ++server) {
    if (shares_[server].empty()) continue;
    Writer request = links_.request(server, Op::kPull);
    request.text(spec.name()).integer(columns).integer(create).array<Key>(shares_[server]);
  }
  links_.exchange();

  const std::size_t width = spec.width(columns);
  std::vector<const float*> next(shares_.size());
  for (std::size_t server = 0; server < shares_.size(); ++server) {
    if (shares_[server].empty()) continue;
    const std::span<const float> values = links_.reply(server).array<float>();
    spec.check_size(values.size(), shares_[server].size(), columns);
    next[server] = values.data();
  }
  for (std::size_t i = 0; i < rows_.size(); ++i)
    rows_[i] = const_cast<float*>(std::exchange(next[owners_[i]], next[owners_[i]] + width));
  spread(set_.places(), rows_.data(), width, out);
}

void Router::push(Change change, Pace pace, int staleness, const Batches& batches) {
  links_.begin();
  for (std::size_t server = 0; server < shares_.size(); ++server)
    links_.request(server, Op::kPush).integer(change).integer(pace).integer(staleness);

  std::vector<float*> next(shares_.size());
  for (const auto& [name, batch] : batches) {
    route(batch.keys);
    const std::size_t width = batch.spec->width(columns_of(change));
    for (std::size_t server = 0; server < shares_.size(); ++server) {
      Writer out = links_.more(server).text(name).integer(batch.steps).array<Key>(shares_[server]);
      next[server] = out.room_for<float>(shares_[server].size() * width);
    }
    for (std::size_t i = 0; i < rows_.size(); ++i)
      rows_[i] = std::exchange(next[owners_[i]], next[owners_[i]] + width);

    std::span<const std::uint32_t> places = set_.places();
    std::uint32_t seen = 0;
    for (std::size_t list = 0; list < batch.keys.size(); ++list) {
      const auto own = places.first(batch.keys[list].size());
      places = places.subspan(own.size());
      if (change == Change::kGradient) {
        add_up(own, batch.values[list], width, rows_.data(), seen);
        continue;
      }
      for (std::size_t i = 0; i < own.size(); ++i)
        std::copy_n(batch.values[list] + i * width, width, rows_[own[i]]);
    }
    for (std::size_t server = 0; server < shares_.size(); ++server) {
      const std::size_t floats = shares_[server].size() * width;
      batch.spec->check_finite({next[server] - floats, floats});
    }
  }
  links_.exchange();
}

}  // namespace convoy::ps
