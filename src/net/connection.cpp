#include "net/connection.h"

#include <array>
#include <boost/asio/connect.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/write.hpp>
#include <utility>

#include "base/error.h"
#include "net/framing.h"

namespace convoy::net {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

class Connection::State : public std::enable_shared_from_this<State> {
 public:
  State(Loop& loop, tcp::socket socket, Endpoint peer, const ConnectionOptions& options)
      : loop_(loop),
        socket_(std::move(socket)),
        resolver_(loop.context()),
        peer_(std::move(peer)),
        options_(options),
        framing_(socket_.is_open() ? Framing::Side::kServer : Framing::Side::kClient, options.token,
                 options.max_payload),
        deadline_(loop) {}

  void start(Handlers handlers) {
    handlers_ = std::move(handlers);
    expect_within(options_.handshake_timeout);
    if (socket_.is_open()) return begin();
    if (is_numeric(peer_.host)) {  // Asio would start a thread to look it up.
      error_code ignored;
      return connect(resolver_.resolve(peer_.host, concat(peer_.port), ignored));
    }
    resolver_.async_resolve(peer_.host, concat(peer_.port), tcp::resolver::numeric_service,
                            [self = shared_from_this()](error_code error, const auto& found) {
                              if (self->survives(error)) self->connect(found);
                            });
  }

  void send(std::string_view payload) {
    if (closed_) return;
    framing_.send(payload);
    flush();
    if (queued_.size() <= options_.max_backlog) return;
    queued_.clear();
    loop_.post([self = shared_from_this()] {
      self->close({Closure::Kind::kLost, "the peer does not read what it is sent"});
    });
  }

  void drop() {
    closed_ = true;
    deadline_.cancel();
    resolver_.cancel();
    error_code ignored;
    socket_.close(ignored);
  }

  [[nodiscard]] const Endpoint& peer() const { return peer_; }

 private:
  void connect(const tcp::resolver::results_type& addresses) {
    asio::async_connect(socket_, addresses,
                        [self = shared_from_this()](error_code error, const tcp::endpoint&) {
                          if (self->survives(error)) self->begin();
                        });
  }

  void begin() {
    error_code ignored;
    socket_.set_option(tcp::no_delay(true), ignored);
    flush();
    read();
  }

  void read() {
    socket_.async_read_some(asio::buffer(block_),
                            [self = shared_from_this()](error_code error, std::size_t size) {
                              if (self->survives(error)) self->take({self->block_.data(), size});
                            });
  }

  void take(std::string_view bytes) {
    try {
      const bool was_open = framing_.is_open();
      const std::vector<std::string> payloads = framing_.receive(bytes);
      const bool opened = framing_.is_open() && !was_open;
      flush();
      if (opened || !payloads.empty()) expect_within(options_.silence_timeout);
      if (opened && handlers_.on_open) handlers_.on_open();
      for (const auto& payload : payloads) {
        if (!closed_) handlers_.on_frame(payload);
      }
    } catch (const Error& error) {
      flush();
      const bool rejected = error.kind() == ErrorKind::kMismatch;
      close({rejected ? Closure::Kind::kRejected : Closure::Kind::kLost, error.what()});
    }
    if (!closed_) read();
  }

  void flush() {
    queued_ += framing_.take_output();
    if (closed_ || !writing_.empty() || queued_.empty()) return;
    // What fits goes at once, so that it is not lost if this side closes next.
    const ssize_t sent = ::send(socket_.native_handle(), queued_.data(), queued_.size(),
                                MSG_DONTWAIT | MSG_NOSIGNAL);
    queued_.erase(0, static_cast<std::size_t>(std::max<ssize_t>(sent, 0)));
    if (queued_.empty()) return;
    writing_ = std::exchange(queued_, {});
    asio::async_write(socket_, asio::buffer(writing_),
                      [self = shared_from_this()](error_code error, std::size_t) {
                        self->writing_.clear();
                        if (self->survives(error)) self->flush();
                      });
  }

  void expect_within(Duration limit) {
    deadline_.after(limit, [this, limit] {
      shared_from_this()->close({Closure::Kind::kLost, "no answer within " + seconds_text(limit)});
    });
  }

  bool survives(error_code error) {
    if (error == asio::error::connection_refused) {
      close({Closure::Kind::kRefused, "nothing listens there"});
    } else if (error == asio::error::eof || error == asio::error::connection_reset ||
               error == asio::error::broken_pipe) {
      close({Closure::Kind::kEnded, "the connection was closed"});
    } else if (error) {
      close({Closure::Kind::kLost, error.message()});
    }
    return !closed_;
  }

  void close(const Closure& closure) {
    if (closed_) return;
    drop();
    handlers_.on_close(closure);
  }

  Loop& loop_;
  tcp::socket socket_;
  tcp::resolver resolver_;
  Endpoint peer_;
  ConnectionOptions options_;
  Framing framing_;
  Timer deadline_;
  Handlers handlers_;
  std::array<char, std::size_t{16} << 10> block_{};
  std::string queued_;
  std::string writing_;
  bool closed_ = false;
};

Connection::Connection(Loop& loop, const Endpoint& peer, const ConnectionOptions& options)
    : state_(std::make_shared<State>(loop, tcp::socket(loop.context()), peer, options)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): cancelling throws only on a broken reactor.
Connection::~Connection() { state_->drop(); }

void Connection::start(Handlers handlers) { state_->start(std::move(handlers)); }
void Connection::send(std::string_view payload) { state_->send(payload); }
const std::string& Connection::peer_address() const { return state_->peer().host; }

struct Listener::State {
  Loop& loop;
  tcp::acceptor acceptor;
  Timer pause;
  ConnectionOptions options;
  Accept accept;
};

std::unique_ptr<Listener> Listener::open(Loop& loop, const Endpoint& address,
                                         const ConnectionOptions& options, Accept accept) {
  const std::shared_ptr<State> state(
      new State{loop, tcp::acceptor(loop.context()), Timer(loop), options, std::move(accept)});
  try {
    const tcp::endpoint local(asio::ip::make_address(address.host),
                              static_cast<std::uint16_t>(address.port));
    state->acceptor = tcp::acceptor(loop.context(), local);
  } catch (const boost::system::system_error& error) {
    if (error.code() == asio::error::address_in_use) return nullptr;
    fail(ErrorKind::kSystem, "cannot listen on ", to_string(address), ": ", error.code().message());
  }
  accept_next(state);
  return std::unique_ptr<Listener>(new Listener(state));
}

void Listener::accept_next(const std::shared_ptr<State>& state) {
  state->acceptor.async_accept([weak = std::weak_ptr(state)](error_code error, tcp::socket socket) {
    const auto alive = weak.lock();
    if (!alive) return;
    if (error) {  // Out of descriptors, most likely. Silent clients are dropped soon.
      return alive->pause.after(100ms, [weak] { accept_next(weak.lock()); });
    }
    accept_next(alive);
    const tcp::endpoint remote = socket.remote_endpoint(error);
    const Endpoint peer{remote.address().to_string(), remote.port()};
    alive->accept(std::unique_ptr<Connection>(new Connection(std::make_shared<Connection::State>(
        alive->loop, std::move(socket), peer, alive->options))));
  });
}

Listener::~Listener() = default;

int Listener::port() const { return state_->acceptor.local_endpoint().port(); }

}  // namespace convoy::net
