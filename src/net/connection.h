#pragma once

// Framed, authenticated TCP connections on a Loop. Callbacks never run inside a call to these
// classes, nor after their object is destroyed.

#include <functional>
#include <memory>
#include <string>

#include "net/address.h"
#include "net/loop.h"

namespace convoy::net {

struct ConnectionOptions {
  std::string token;
  std::size_t max_payload = std::size_t{2} << 20;   ///< Of a frame received.
  std::size_t max_backlog = std::size_t{32} << 20;  ///< Bytes that the peer has yet to read.
  Duration handshake_timeout = 5s;
  Duration silence_timeout = 60s;  ///< Between whole frames received.
};

struct Closure {
  enum class Kind : std::uint8_t {
    kRefused,   ///< The machine answered, and nothing listens there.
    kEnded,     ///< The peer closed or reset the connection.
    kLost,      ///< No answer, a deadline, or a breach of the protocol.
    kRejected,  ///< Another token or version. Trying again is of no use.
  };
  Kind kind;
  std::string reason;
};

class Connection {
 public:
  struct Handlers {
    std::function<void()> on_open;
    /// An Error thrown here closes the connection.
    std::function<void(const std::string&)> on_frame;
    std::function<void(const Closure&)> on_close;
  };

  Connection(Loop& loop, const Endpoint& peer, const ConnectionOptions& options);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  void start(Handlers handlers);
  /// Only after `on_open`.
  void send(std::string_view payload);
  [[nodiscard]] const std::string& peer_address() const;

 private:
  friend class Listener;
  class State;
  explicit Connection(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

class Listener {
 public:
  using Accept = std::function<void(std::unique_ptr<Connection>)>;

  /// Null if the port is in use; other failures throw. `address.host` is numeric.
  static std::unique_ptr<Listener> open(Loop& loop, const Endpoint& address,
                                        const ConnectionOptions& options, Accept accept);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  [[nodiscard]] int port() const;

 private:
  struct State;
  explicit Listener(std::shared_ptr<State> state) : state_(std::move(state)) {}
  static void accept_next(const std::shared_ptr<State>& state);

  std::shared_ptr<State> state_;
};

}  // namespace convoy::net
