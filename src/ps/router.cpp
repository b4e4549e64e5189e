#include "ps/router.h"

#include <numeric>

#include "ps/kernels.h"
#include "ps/table.h"

namespace convoy::ps {

void Router::Route::plan(std::span<const Keys> lists, std::size_t servers) {
  set.index(lists);
  const Keys unique = set.unique();
  std::array<std::uint32_t, kMaxStripes> next{};
  for (const Key key : unique) ++next[stripe_of(key)];
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0U);
  order.resize(unique.size());
  for (std::size_t i = 0; i < unique.size(); ++i) order[next[stripe_of(unique[i])]++] = i;

  shares.resize(servers);
  for (std::vector<Key>& share : shares) share.clear();
  places.resize(unique.size());
  for (const std::uint32_t i : order) {
    const std::size_t server = servers == 1 ? 0 : server_of(unique[i], servers);
    places[i] = {server, shares[server].size()};
    shares[server].push_back(unique[i]);
  }
}

void Router::Route::locate(std::span<float* const> starts, std::size_t width) {
  rows.resize(places.size());
  for (std::size_t i = 0; i < rows.size(); ++i)
    rows[i] = starts[places[i].first] + places[i].second * width;
}

void Router::write_pulls(std::span<const Fetch> fetches) {
  pulled_.clear();
  spare_.clear();
  for (const Fetch& fetch : fetches) {
    Route* route = &last_pulls_[fetch.spec->name()];
    if (std::ranges::count(pulled_, route) > 0) route = &spare_.emplace_back();
    route->given.clear();
    route->plan({&fetch.keys, 1}, links_.size());
    if (fetch.create) route->given.assign(fetch.keys.begin(), fetch.keys.end());
    pulled_.push_back(route);
  }
  for (std::size_t server = 0; server < links_.size(); ++server) {
    bool has_request = false;
    for (std::size_t i = 0; i < fetches.size(); ++i) {
      if (pulled_[i]->shares[server].empty()) continue;
      if (!std::exchange(has_request, true)) links_.request(server, Op::kPull);
      Writer out = links_.more(server).text(fetches[i].spec->name()).integer(fetches[i].columns);
      out.integer(fetches[i].create).array<Key>(pulled_[i]->shares[server]);
    }
  }
}

void Router::read_pulls(std::span<const Fetch> fetches) {
  std::vector<std::optional<Reader>> replies(links_.size());
  std::vector<float*> starts(links_.size());
  for (std::size_t i = 0; i < fetches.size(); ++i) {
    const Fetch& fetch = fetches[i];
    Route& route = *pulled_[i];
    for (std::size_t server = 0; server < links_.size(); ++server) {
      if (route.shares[server].empty()) continue;
      if (!replies[server]) replies[server] = links_.reply(server);
      const std::span<const float> values = replies[server]->array<float>();
      fetch.spec->check_size(values.size(), route.shares[server].size(), fetch.columns);
      starts[server] = const_cast<float*>(values.data());
    }
    const std::size_t width = fetch.spec->width(fetch.columns);
    route.locate(starts, width);
    spread(route.set.places(), route.rows.data(), width, fetch.out);
  }
}

void Router::pull(std::span<const Fetch> fetches) {
  links_.begin();
  write_pulls(fetches);
  links_.exchange();
  read_pulls(fetches);
}

void Router::write_batch(const std::string& name, const Batch& batch, Change change) {
  const auto pulled = last_pulls_.find(name);
  const bool was_pulled = pulled != last_pulls_.end() && batch.keys.size() == 1 &&
                          !batch.keys[0].empty() &&
                          std::ranges::equal(batch.keys[0], pulled->second.given);
  Route& route = was_pulled ? pulled->second : of_push_;
  if (!was_pulled) route.plan(batch.keys, links_.size());

  const std::size_t width = batch.spec->width(columns_of(change));
  std::vector<float*> starts(links_.size());
  for (std::size_t server = 0; server < links_.size(); ++server) {
    const std::vector<Key>& share = route.shares[server];
    Writer out = links_.more(server).text(name).integer(batch.steps).array<Key>(share);
    starts[server] = out.room_for<float>(share.size() * width);
  }
  route.locate(starts, width);

  std::span<const std::uint32_t> places = route.set.places();
  std::uint32_t seen = 0;
  for (std::size_t list = 0; list < batch.keys.size(); ++list) {
    const auto own = places.first(batch.keys[list].size());
    places = places.subspan(own.size());
    if (change == Change::kGradient || change == Change::kMeasure) {
      add_up(own, batch.values[list], width, route.rows.data(), seen);
      continue;
    }
    for (std::size_t i = 0; i < own.size(); ++i)
      std::copy_n(batch.values[list] + i * width, width, route.rows[own[i]]);
  }
  for (std::size_t server = 0; server < links_.size(); ++server)
    batch.spec->check_finite({starts[server], route.shares[server].size() * width});
}

double Router::push(const PushHeader& header, const Batches& batches, std::span<const Fetch> then) {
  links_.begin();
  for (std::size_t server = 0; server < links_.size(); ++server) {
    Writer out = links_.request(server, Op::kPush).integer(header.change).integer(header.pace);
    out.integer(header.staleness).real(header.rate_factor).real(header.scale);
  }
  for (const auto& [name, batch] : batches) write_batch(name, batch, header.change);
  links_.send();
  write_pulls(then);
  links_.exchange();
  read_pulls(then);
  double squares = 0;
  for (std::size_t server = 0; server < links_.size(); ++server)
    squares += links_.first_reply(server).real();
  return squares;
}

}  // namespace convoy::ps
