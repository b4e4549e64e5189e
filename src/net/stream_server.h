#pragma once

#include <functional>

#include "net/stream.h"

namespace convoy::net {

/// A request that awaits its reply. Any thread may use it. Its connection lives as long as it does,
/// and reads no further request until then.
class Call {
 public:
  virtual ~Call() = default;

  /// Sends `reply`. The client has `patience` to read it.
  virtual void respond(Duration patience) = 0;
  /// Runs `action` on the connection's thread.
  virtual void after(Duration delay, std::function<void()> action) = 0;

  Frame request;
  Frame reply;
};

/// Serves Streams on a port, with an event loop for each core. A handler must not wait for another
/// connection, which may have the same thread.
class StreamServer {
 public:
  using Handler = std::function<void(const std::shared_ptr<Call>&)>;

  struct Options {
    std::string token;  ///< Empty: none.
    std::size_t max_frame_bytes = 0;
    std::size_t max_connections = 0;
    int threads = 1;
    /// Makes a new connection's handler, which is destroyed with the connection.
    std::function<Handler()> make_handler;
    /// Writes the last reply of a connection whose frame was refused.
    std::function<void(Frame&, const std::exception&)> refuse;
    /// Runs ten times a second.
    std::function<void()> tick;
  };

  /// Listens when it returns, and accepts connections from `start` on.
  StreamServer(const Endpoint& address, Options options);
  StreamServer(const StreamServer&) = delete;
  StreamServer& operator=(const StreamServer&) = delete;
  /// Closes all connections. No Call may be left outside it.
  ~StreamServer();

  void start();
  [[nodiscard]] int port() const;
  /// Runs `action` once on each of `count` threads, other than the caller's.
  void post_to_others(int count, const std::function<void()>& action);
  /// No handler runs once it has returned.
  void stop();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace convoy::net
