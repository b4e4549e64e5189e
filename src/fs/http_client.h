#pragma once

#include <map>
#include <mutex>

#include "base/clock.h"
#include "fs/storage.h"

namespace convoy::fs {

/// By name in lower case.
using Headers = std::map<std::string, std::string>;

struct HttpReply {
  int status = 0;
  Headers headers;
  std::string body;

  [[nodiscard]] bool ok() const { return status / 100 == 2; }
  /// Whether the status says that the same request may work later.
  [[nodiscard]] bool asks_for_retry() const;
  /// Empty if there is none.
  [[nodiscard]] std::string header(const std::string& name) const;
};

using Receiver = std::function<void(const HttpReply& reply, std::string_view bytes)>;

struct HttpRequest {
  std::string method;
  std::string url;
  Headers headers;
  Source* body = nullptr;
  /// If set, it takes the body of a successful reply. Others are kept, up to 64 MiB.
  Receiver receiver;
  std::string ca_bundle;
};

/// Blocking requests over kept connections, from any thread. It follows no redirect.
class HttpClient {
 public:
  /// The proxies come from `environment`. Loopback is always reached directly.
  explicit HttpClient(Environment environment) : environment_(std::move(environment)) {}
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  ~HttpClient();

  /// One attempt. Throws a Fault unless a whole reply comes, and so when no byte has moved for
  /// half of `timeout` or for a minute.
  HttpReply send(const HttpRequest& request, Duration timeout);

 private:
  void* take_session();
  void forget_sessions_after_fork();

  Environment environment_;
  std::mutex mutex_;
  std::vector<void*> idle_sessions_;  ///< Multi handles, which own the connections.
  int process_ = 0;
};

}  // namespace convoy::fs
