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

/// Turns batches into a request for each server, with every key in them once. For one thread at a
/// time.
class Router {
 public:
  explicit Router(ServerConnections& links) : links_(links), shares_(links.size()) {}

  void pull(const Spec& spec, Keys keys, Columns columns, bool create, float* out);

  /// The rows of equal keys are added, or for an assignment the last counts. Every server gets a
  /// request, so that all count the same steps. None does if a value is not finite.
  void push(Change change, Pace pace, int staleness, const Batches& batches);

 private:
  void route(std::span<const Keys> lists);

  ServerConnections& links_;
  KeySet set_;
  std::vector<std::vector<Key>> shares_;  ///< By server.
  std::vector<std::uint32_t> owners_;     ///< The server of each unique key.
  std::vector<float*> rows_;              ///< Where each unique key's floats lie in a frame.
};

}  // namespace convoy::ps
