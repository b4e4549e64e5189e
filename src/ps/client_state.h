#pragma once

#include <convoy/ps_client.h>

#include <atomic>
#include <functional>

#include "ps/geo.h"

namespace convoy::ps {

/// A thread must hold the lock from `turn` to use any member.
class Client::State {
 public:
  explicit State(const ClientOptions& options) : links(options) {}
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
  void pull(const Spec& spec, Keys keys, bool create, float* out);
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
  /// If set, it is called after each shrink.
  std::function<void(const std::string&, const ShrinkOptions&)> after_shrink;

 private:
  std::mutex mutex_;
  std::map<std::string, Known> known_;
};

}  // namespace convoy::ps
