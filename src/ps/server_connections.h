#pragma once

#include <unistd.h>

#include <functional>

#include "ps/replayer.h"

namespace convoy::ps {

/// What a trainer that has a launcher does about lost processes.
struct RecoveryOptions {
  /// The bytes of requests that it keeps for a server's replacement. 0: it keeps none.
  std::uint64_t replay_limit = 0;
  bool is_replacement = false;  ///< It takes the place of a lost trainer.
};

/// A client's connection to each server, for one thread at a time.
///
/// An *exchange* has one request for each of some servers. It may have a pull as a second request,
/// which does not wait for the reply to the first.
class ServerConnections {
 public:
  explicit ServerConnections(ClientOptions options, const RecoveryOptions& recovery = {});
  ServerConnections(const ServerConnections&) = delete;
  ServerConnections& operator=(const ServerConnections&) = delete;
  ~ServerConnections();

  [[nodiscard]] std::size_t size() const { return links_.size(); }
  [[nodiscard]] const ClientOptions& options() const { return options_; }
  /// False in a forked child, whose sockets are its parent's.
  [[nodiscard]] bool is_owner() const { return ::getpid() == owner_; }

  /// Drops the requests of the last exchange.
  void begin();
  /// Adds a request for this server to the exchange.
  Writer request(std::size_t server, Op op);
  /// Appends to the server's newest request.
  Writer more(std::size_t server);
  /// Sends the requests so far, so that the servers work while the second ones are written.
  void send();

  /// Sends all requests and then reads all replies, so the servers work side by side. Throws the
  /// first error once all have answered. `patience` is how long they may take, if not the timeout.
  void exchange(std::optional<Duration> patience = std::nullopt);
  /// Returns the reply to the server's first request, or to its newest.
  [[nodiscard]] Reader first_reply(std::size_t server) const;
  [[nodiscard]] Reader reply(std::size_t server) const;

  /// The same request for all servers. Returns their replies.
  std::vector<Reader> ask_all(Op op, const std::function<void(Writer)>& fill = {},
                              std::optional<Duration> patience = std::nullopt);

  /// Records that the save with this stamp has the effects of all requests so far.
  void mark_save(const std::string& stamp);
  /// Returns a function that any thread may call once that save is committed.
  [[nodiscard]] std::function<void()> on_stored(const std::string& directory,
                                                const std::string& stamp) const;
  /// How often it has heard that a client without a log has changed tables.
  [[nodiscard]] std::int64_t invalidations() const { return invalidations_; }
  [[nodiscard]] bool keeps_log() const { return greeting_.keeps_log; }

  /// Tells the servers that can be reached at once that this client has finished. No request may
  /// follow.
  void close();
  /// Closes the connections without telling the servers, as a crash would. In a forked child it
  /// closes only the child's descriptors, so that the parent's connections end with the parent.
  void abandon();
  [[nodiscard]] bool is_closed() const { return is_closed_; }

 private:
  struct Request {
    Op op = Op::kHello;
    std::int64_t sequence = 0;
    net::Frame frame;
    net::Frame reply;
  };
  struct Connection {
    ServerLink link;
    std::string incarnation;
    std::array<Request, 2> requests;
    // Counts of `requests` in this exchange.
    std::size_t written = 0;
    std::size_t logged = 0;
    std::size_t sent = 0;
    std::size_t answered = 0;
    int breaks = 0;
    bool has_reconnected = false;       ///< In this exchange, so a request may have run twice.
    std::int64_t unlogged_changes = 0;  ///< As the server has last counted them.
  };

  void reconnect(std::size_t server);
  /// Sends the server's requests, and with `reads` reads their replies. It survives a broken
  /// connection.
  void advance(std::size_t server, bool reads, Duration patience);
  /// Logs the new requests, and runs `advance` for each server.
  void advance_all(bool reads, Duration patience);
  void log_replies();

  ClientOptions options_;
  Greeting greeting_;
  pid_t owner_ = ::getpid();
  std::vector<Connection> links_;
  std::shared_ptr<Replayer> replayer_;  ///< Null without a log.
  std::int64_t sequence_ = 0;
  std::int64_t invalidations_ = 0;
  bool is_closed_ = false;
};

}  // namespace convoy::ps
