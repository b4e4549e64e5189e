#pragma once

#include <map>

#include "ps/keys.h"
#include "ps/server_connections.h"
#include "ps/spec.h"

namespace convoy::ps {

/// One table's part of a push: lists of keys, each with a row of floats for every key.
struct Batch {
  const Spec* spec = nullptr;
  std::vector<Keys> keys;
  std::vector<const float*> values;
  std::int64_t steps = 0;
};
using Batches = std::map<std::string, Batch>;

/// One batch of a pull.
struct Fetch {
  const Spec* spec = nullptr;
  Keys keys;
  Columns columns = Columns::kWeights;
  bool create = true;
  float* out = nullptr;
};

/// What a push says beside its tables.
struct PushHeader {
  Change change = Change::kGradient;
  Pace pace = Pace::kNobody;
  int staleness = 0;
  double rate_factor = 1;
  double scale = 1;
};

/// Turns batches into a request for each server, with every key in them once. For one thread at a
/// time.
class Router {
 public:
  explicit Router(ServerConnections& links) : links_(links) {}

  void pull(std::span<const Fetch> fetches);
  void pull(const Fetch& fetch) { pull({&fetch, 1}); }

  /// The rows of equal keys are added, or for an assignment the last counts. Every server gets a
  /// request, so that all count the same steps. None does if a value is not finite. `then` is
  /// pulled after the push, in the same round trip. Returns the servers' sum of squares.
  double push(const PushHeader& header, const Batches& batches, std::span<const Fetch> then = {});

 private:
  /// Where the keys of a batch go.
  struct Route {
    void plan(std::span<const Keys> lists, std::size_t servers);
    /// Sets `rows` to where each unique key's floats lie, given the start of each server's.
    void locate(std::span<float* const> starts, std::size_t width);

    std::vector<Key> given;  ///< The keys of a pull, by which its push finds this route.
    KeySet set;
    std::vector<std::vector<Key>> shares;  ///< By server.
    /// For each unique key, its server and its place in that server's share.
    std::vector<std::pair<std::uint32_t, std::uint32_t>> places;
    std::vector<std::uint32_t> order;
    std::vector<float*> rows;
  };

  void write_pulls(std::span<const Fetch> fetches);
  void read_pulls(std::span<const Fetch> fetches);
  void write_batch(const std::string& name, const Batch& batch, Change change);

  ServerConnections& links_;
  std::map<std::string, Route> last_pulls_;  ///< By table.
  std::deque<Route> spare_;                  ///< For further batches of a table in one pull.
  std::vector<Route*> pulled_;               ///< By fetch.
  Route of_push_;
};

}  // namespace convoy::ps
