#pragma once

#include <convoy/ps_client.h>

#include <atomic>
#include <functional>

#include "ps/geo.h"

namespace convoy::ps {

/// A dense vector as rows, the last filled up with zeros.
struct Blocks {
  Blocks(const Spec& spec, std::span<const float> vector);
  void send(Router& router, const Spec& spec, Change change) const;

  std::vector<Key> keys;
  std::vector<float> values;
};

/// A thread must hold the lock from `turn` to use any member.
class Client::State {
 public:
  explicit State(const ClientOptions& options, const RecoveryOptions& recovery = {})
      : links(options, recovery) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State();

  /// Locks the client. The wait can be interrupted, and lasts as long as another thread's request.
  [[nodiscard]] std::unique_lock<std::mutex> turn();

  /// A table as the servers last described it.
  struct Known {
    Spec spec;
    TableInfo info;
  };
  const Known& describe(const std::string& table);
  const Known& known(const std::string& table);
  const Spec& sparse(const std::string& table);
  void declare(const Spec& spec, bool is_new_rate = false);

  [[nodiscard]] bool is_geo() const { return mode.mode == Mode::kGeo; }
  void pull(std::span<const Lookup> lookups);
  /// The mode sets the header's pace. `next` is pulled afterwards. Returns the servers' sum of
  /// squares for Change::kMeasure, which needs the synchronous mode.
  double push(PushHeader header, std::span<const Gradient> gradients,
              std::span<const Lookup> next = {});
  /// Returns trainer 0's note.
  std::string barrier(const std::string& note = "");
  /// Gives the servers what only this trainer has.
  void flush();
  /// After a load, by any client.
  void forget_tables();

  ServerConnections links;
  Router router{links};
  Geo geo{router};
  ModeOptions mode;
  /// A copy of `mode.mode`, for threads that do not hold the lock.
  std::atomic<Mode> kind = Mode::kSync;
  /// Counts this client's changes to rows other than pushes. Rows pulled before a change are stale.
  std::atomic<std::int64_t> changes = 0;
  /// How many trainers had been replaced when this one last passed a barrier.
  std::atomic<int> replacements = 0;
  /// If set, it is called after each shrink.
  std::function<void(const std::string&, const ShrinkOptions&)> after_shrink;

 private:
  class Fetches;

  std::mutex mutex_;
  std::map<std::string, Known> known_;
};

}  // namespace convoy::ps
