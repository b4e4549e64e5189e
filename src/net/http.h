#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "net/address.h"
#include "net/loop.h"

namespace convoy::net {

/// Paths of PEM files. Without an authority, the system's are trusted.
struct TlsFiles {
  std::string authority;
  std::string certificate;
  std::string key;
};

/// Loaded certificates, which connections share.
class TlsContext;

/// Throws, naming the file that cannot be used.
std::shared_ptr<TlsContext> load_tls(const TlsFiles& files);

struct HttpResult {
  enum class Kind : std::uint8_t {
    kAnswered,
    kNotSent,    ///< No connection came about, so the request had no effect.
    kBroken,     ///< It may have had one.
    kUntrusted,  ///< One side did not accept the other's certificate.
  };
  Kind kind;
  int status = 0;
  std::string text;  ///< What is left of the body, or else the cause.
};

/// An HTTP/1.1 connection on a Loop, for one POST at a time. It has no deadline of its own:
/// destroying it cancels the request, also from inside a callback.
class HttpConnection {
 public:
  /// A body, or one line of a streamed body, may be this long.
  static constexpr std::size_t kMaxBody = std::size_t{64} << 20;

  struct Post {
    std::string path;
    std::vector<std::string> headers;
    std::string body;
    /// If set, it takes the lines of a successful answer as they come.
    std::function<void(const std::string&)> on_line;
    std::function<void(const HttpResult&)> on_end;
  };

  /// Without `tls` it speaks plain HTTP.
  HttpConnection(Loop& loop, Endpoint server, std::shared_ptr<TlsContext> tls);
  HttpConnection(const HttpConnection&) = delete;
  HttpConnection& operator=(const HttpConnection&) = delete;
  ~HttpConnection();

  void send(Post post);

  /// Whether the last answer has ended and the server has not closed the connection since.
  [[nodiscard]] bool is_reusable() const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace convoy::net
