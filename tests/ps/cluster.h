#pragma once

#include <convoy/ps_client.h>

#include <filesystem>
#include <future>
#include <numeric>

#include "base/system.h"
#include "ps/server.h"
#include "support.h"

namespace convoy::ps {

using Floats = std::vector<float>;
using KeyList = std::vector<Key>;
using testing::Each;

/// Servers on loopback, in this process.
struct Cluster {
  explicit Cluster(int count, const ServiceOptions& options = {}) : options(options) {
    servers.reserve(count);
    addresses.reserve(count);
    for (int i = 0; i < count; ++i) {
      servers.push_back(std::make_unique<Server>(net::Endpoint{"127.0.0.1", 0}, "secret", options));
      addresses.push_back(concat("127.0.0.1:", servers.back()->port()));
    }
  }

  [[nodiscard]] Client client(int rank = 0, int trainers = 0) const {
    return Client({addresses, "secret", 2min, trainers, rank});
  }

  /// Puts an empty server on the same port.
  void replace(std::size_t index) {
    servers[index].reset();
    servers[index] =
        std::make_unique<Server>(net::parse_endpoint(addresses[index]), "secret", options);
  }

  /// Runs `action` for each trainer, side by side.
  void train(int trainers, const std::function<void(const Client&, int)>& action) const {
    std::vector<std::future<void>> all;
    all.reserve(trainers);
    for (int rank = 0; rank < trainers; ++rank) {
      all.push_back(
          std::async(std::launch::async, [&, rank] { action(client(rank, trainers), rank); }));
    }
    for (auto& one : all) one.get();
  }

  ServiceOptions options;
  std::vector<std::unique_ptr<Server>> servers;
  std::vector<std::string> addresses;
};

/// A row goes down by exactly what is pushed, from 0.
inline const TableOptions kCounter{.lr = 1, .init_range = 0};

inline KeyList keys_below(int count) {
  KeyList keys(count);
  std::iota(keys.begin(), keys.end(), 0);
  return keys;
}

inline Floats rows_of(const Client& client, const std::string& table, const KeyList& keys,
                      bool create = false) {
  Floats rows(keys.size() * client.info(table).dim);
  client.pull(table, keys, rows, create);
  return rows;
}

inline Floats state_of(const Client& client, const std::string& table, const KeyList& keys) {
  Floats state(keys.size() * client.info(table).state_dim);
  client.pull_state(table, keys, state);
  return state;
}

/// For a table of dimension 1.
inline void push_ones(const Client& client, const KeyList& keys) {
  client.push("t", keys, Floats(keys.size(), 1));
}

struct Folder {
  Folder() = default;
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
  std::string path = std::filesystem::temp_directory_path() / ("convoy-test-" + random_hex(16));
};

}  // namespace convoy::ps
