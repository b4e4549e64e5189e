#include "net/http.h"

#include <netinet/tcp.h>

#include <array>
#include <boost/asio/connect.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/fd.h"
#include "base/text_file.h"

namespace convoy::net {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

constexpr int kMaxTlsFileMib = 16;

class TlsContext {
 public:
  asio::ssl::context context{asio::ssl::context::tls_client};
};

std::shared_ptr<TlsContext> load_tls(const TlsFiles& files) {
  auto tls = std::make_shared<TlsContext>();
  asio::ssl::context& context = tls->context;
  ::SSL_CTX_set_min_proto_version(context.native_handle(), TLS1_2_VERSION);
  context.set_verify_mode(asio::ssl::verify_peer);
  const auto load = [](const std::string& path, const auto& action) {
    if (path.empty()) return;
    read_limited_file(path, "TLS file", kMaxTlsFileMib);  // OpenSSL would read any amount.
    try {
      action();
    } catch (const boost::system::system_error& error) {
      fail_invalid("cannot use ", path, " for TLS: ", error.code().message());
    }
  };
  if (files.authority.empty()) context.set_default_verify_paths();
  load(files.authority, [&] { context.load_verify_file(files.authority); });
  load(files.certificate, [&] { context.use_certificate_chain_file(files.certificate); });
  // OpenSSL would ask for an encrypted key's password on the terminal.
  context.set_password_callback([](std::size_t, auto) { return std::string(); });
  load(files.key, [&] { context.use_private_key_file(files.key, asio::ssl::context::pem); });
  return tls;
}

class HttpConnection::State : public std::enable_shared_from_this<State> {
 public:
  State(Loop& loop, Endpoint server, std::shared_ptr<TlsContext> tls)
      : server_(std::move(server)),
        tls_(std::move(tls)),
        resolver_(loop.context()),
        socket_(loop.context()) {}

  void send(Post post) {
    post_ = std::move(post);
    request_ =
        concat("POST ", post_.path, " HTTP/1.1\r\nHost: ", to_string(server_),
               "\r\nContent-Type: application/json\r\nContent-Length: ", post_.body.size(), "\r\n");
    for (const auto& header : post_.headers) request_ += header + "\r\n";
    request_ += "\r\n" + post_.body;
    parser_.emplace();
    parser_->eager(true);
    parser_->body_limit(UINT64_MAX);  // A stream has no end; `parse` limits what is held.
    reusable_ = false;
    if (socket_.is_open()) return write();
    resolver_.async_resolve(
        server_.host, concat(server_.port), tcp::resolver::numeric_service,
        [self = shared_from_this()](error_code error, const tcp::resolver::results_type& found) {
          if (self->survives(error)) self->connect(found);
        });
  }

  void drop() {
    closed_ = true;
    resolver_.cancel();
    error_code ignored;
    socket_.close(ignored);
  }

  bool is_reusable() {
    return reusable_ && !closed_ && !wait_readable(socket_.native_handle(), {});
  }

 private:
  void connect(const tcp::resolver::results_type& addresses) {
    asio::async_connect(socket_, addresses,
                        [self = shared_from_this()](error_code error, const tcp::endpoint&) {
                          if (!self->survives(error)) return;
                          self->tune();
                          self->tls_ ? self->shake_hands() : self->write();
                        });
  }

  /// A quiet stream must notice a server that has vanished, and outlast a NAT's idle timer.
  void tune() {
    const auto set = [&](int level, int name, int value) {
      ::setsockopt(socket_.native_handle(), level, name, &value, sizeof value);
    };
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    set(SOL_SOCKET, SO_KEEPALIVE, 1);
    set(IPPROTO_TCP, TCP_KEEPIDLE, 15);
    set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
    set(IPPROTO_TCP, TCP_KEEPCNT, 3);
  }

  void shake_hands() {
    SSL* const ssl = secure_.emplace(socket_, tls_->context).native_handle();
    if (is_numeric(server_.host)) {
      ::X509_VERIFY_PARAM_set1_ip_asc(::SSL_get0_param(ssl), server_.host.c_str());
    } else {
      ::SSL_set1_host(ssl, server_.host.c_str());
      SSL_set_tlsext_host_name(ssl, server_.host.c_str());
    }
    secure_->async_handshake(asio::ssl::stream_base::client,
                             [self = shared_from_this()](error_code error) {
                               if (self->survives(error)) self->write();
                             });
  }

  void write() {
    sent_ = true;
    auto written = [self = shared_from_this()](error_code, std::size_t) {
      // A server that refuses a request may answer and close before it has read all of it.
      if (!self->closed_) self->read();
    };
    secure_ ? asio::async_write(*secure_, asio::buffer(request_), written)
            : asio::async_write(socket_, asio::buffer(request_), written);
  }

  void read() {
    auto got = [self = shared_from_this()](error_code error, std::size_t size) {
      if (self->closed_) return;
      if (error == asio::error::eof && self->parser_->is_header_done())
        self->parser_->put_eof(error);
      if (self->survives(error)) self->parse({self->block_.data(), size});
    };
    secure_ ? secure_->async_read_some(asio::buffer(block_), got)
            : socket_.async_read_some(asio::buffer(block_), got);
  }

  void parse(std::string_view bytes) {
    input_ += bytes;
    error_code error;
    while (!error && !input_.empty() && !parser_->is_done()) {
      input_.erase(0, parser_->put(asio::buffer(input_), error));
    }
    if (error != http::error::need_more && !survives(error)) return;

    std::string& body = parser_->get().body();
    const int status =
        parser_->is_header_done() ? static_cast<int>(parser_->get().result_int()) : 0;
    while (post_.on_line && status == 200 && !closed_ && body.find('\n') != std::string::npos) {
      const std::string line = body.substr(0, body.find('\n'));
      body.erase(0, line.size() + 1);
      post_.on_line(line);
    }
    if (!survives(body.size() + input_.size() > kMaxBody ? http::error::body_limit : error_code()))
      return;
    if (!parser_->is_done()) return read();
    reusable_ = parser_->keep_alive() && input_.empty();
    end({HttpResult::Kind::kAnswered, status, std::move(body)});
  }

  bool survives(error_code error) {
    if (!error || closed_) return !closed_;
    HttpResult result{sent_ ? HttpResult::Kind::kBroken : HttpResult::Kind::kNotSent, 0,
                      error.message()};
    if (error.category() == asio::error::get_ssl_category() &&
        result.text.find("certificate") != std::string::npos) {
      result.kind = HttpResult::Kind::kUntrusted;
      const auto verdict = ::SSL_get_verify_result(secure_->native_handle());
      result.text =
          verdict != X509_V_OK
              ? concat("its certificate is not trusted: ", ::X509_verify_cert_error_string(verdict))
              : "it did not accept this side's certificate: " + result.text;
    }
    drop();
    end(result);
    return false;
  }

  /// The callback may send the next request.
  void end(const HttpResult& result) { std::exchange(post_.on_end, nullptr)(result); }

  Endpoint server_;
  std::shared_ptr<TlsContext> tls_;
  tcp::resolver resolver_;
  tcp::socket socket_;
  std::optional<asio::ssl::stream<tcp::socket&>> secure_;
  Post post_;
  std::string request_;
  std::optional<http::response_parser<http::string_body>> parser_;
  std::array<char, std::size_t{16} << 10> block_{};
  std::string input_;
  bool sent_ = false;
  bool reusable_ = false;
  bool closed_ = false;
};

HttpConnection::HttpConnection(Loop& loop, Endpoint server, std::shared_ptr<TlsContext> tls)
    : state_(std::make_shared<State>(loop, std::move(server), std::move(tls))) {}

// NOLINTNEXTLINE(bugprone-exception-escape): cancelling throws only on a broken reactor.
HttpConnection::~HttpConnection() { state_->drop(); }

void HttpConnection::send(Post post) { state_->send(std::move(post)); }
bool HttpConnection::is_reusable() const { return state_->is_reusable(); }

}  // namespace convoy::net
