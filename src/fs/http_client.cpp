#include "fs/http_client.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <exception>

#include "base/error.h"
#include "base/interrupt.h"
#include "fs/curl.h"
#include "fs/retry.h"
#include "fs/task_group.h"
#include "fs/url.h"
#include "net/address.h"

namespace convoy::fs {
namespace {

constexpr std::size_t kMaxKeptBody = std::size_t{64} << 20;
constexpr long kBufferBytes = 512L << 10;
constexpr Duration kLongestSilence = 60s;

std::string proxy_variable(const Environment& environment, const std::string& name) {
  return lookup(environment, name).value_or(lookup(environment, upper_case(name)).value_or(""));
}

std::string proxy_for(const Url& url, const Environment& environment) {
  if (net::is_loopback(net::parse_endpoint(url.authority, 0).host)) return "";
  const std::string proxy = proxy_variable(environment, url.scheme + "_proxy");
  return proxy.empty() ? proxy_variable(environment, "all_proxy") : proxy;
}

bool may_pass(CURLcode code) {
  return code != CURLE_UNSUPPORTED_PROTOCOL && code != CURLE_URL_MALFORMAT &&
         code != CURLE_PEER_FAILED_VERIFICATION && code != CURLE_SSL_CACERT_BADFILE;
}

/// One request and its reply.
class Exchange {
 public:
  Exchange(const HttpRequest& request, const Environment& environment)
      : request_(request), url_(parse_url(request.url)) {
    if (easy_ == nullptr) throw std::bad_alloc();
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
    set(CURLOPT_NOBODY, request.method == "HEAD" ? 1L : 0L);
    set(CURLOPT_PATH_AS_IS, 1L);
    set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_BUFFERSIZE, kBufferBytes);
    set(CURLOPT_ERRORBUFFER, error_.data());
    set(CURLOPT_PROXY, proxy_for(url_, environment).c_str());
    set(CURLOPT_NOPROXY, proxy_variable(environment, "no_proxy").c_str());
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    if (!request.ca_bundle.empty()) set(CURLOPT_CAINFO, request.ca_bundle.c_str());
    set(
        CURLOPT_SOCKOPTFUNCTION, +[](void*, curl_socket_t socket, curlsocktype) {
          ::fcntl(socket, F_SETFD, FD_CLOEXEC);
          return CURL_SOCKOPT_OK;
        });
    set(CURLOPT_HEADERFUNCTION, &callback<&Exchange::take_header>);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_WRITEFUNCTION, &callback<&Exchange::take_body>);
    set(CURLOPT_WRITEDATA, this);
    for (const auto& [name, value] : request.headers) add_header(concat(name, ": ", value));
    if (request.method == "PUT" || request.method == "POST") prepare_body();
    set(CURLOPT_HTTPHEADER, headers_.get());
  }

  HttpReply run(CURLM* session, Duration patience) {
    const auto detach = [session](CURL* easy) { curl().multi_remove_handle(session, easy); };
    const std::unique_ptr<CURL, decltype(detach)> attached(easy_.get(), detach);
    check(curl().multi_add_handle(session, easy_.get()));
    for (int running = 0;;) {
      check(curl().multi_perform(session, &running));
      if (thrown_) std::rethrow_exception(thrown_);
      if (running == 0) break;
      if (Clock::now() - last_activity_ > patience) {
        throw Fault(true, concat(url_.authority, " was silent for ", seconds_text(patience)),
                    patience);
      }
      check_cancelled();
      check(curl().multi_wait(session, nullptr, 0, kWaitSlice / 1ms, nullptr));
    }
    int queued = 0;
    const CURLMsg* message = curl().multi_info_read(session, &queued);
    const CURLcode code = message != nullptr ? message->data.result : CURLE_GOT_NOTHING;
    if (code == CURLE_OK) return std::move(reply_);
    // The details of a proxy's fault can quote its URL, with the password.
    const bool in_detail =
        error_[0] != '\0' && std::string_view(error_.data()).find('@') == std::string_view::npos;
    throw Fault(may_pass(code), concat(url_.authority, ": ",
                                       in_detail ? error_.data() : curl().easy_strerror(code)));
  }

 private:
  template <typename Value>
  void set(CURLoption option, Value value) {
    curl().easy_setopt(easy_.get(), option, value);
  }

  static void check(CURLMcode code) {
    if (code != CURLM_OK) throw Fault(false, concat("libcurl failed with code ", +code));
  }

  void add_header(const std::string& line) {
    headers_.reset(curl().slist_append(headers_.release(), line.c_str()));
    if (!headers_) throw std::bad_alloc();
  }

  void prepare_body() {
    const std::uint64_t size = request_.body != nullptr ? request_.body->size() : 0;
    // Asking first costs a round trip, but lets a refusal of a large body arrive whole.
    add_header(size > kBufferBytes ? "expect: 100-continue" : "expect:");
    set(CURLOPT_UPLOAD, 1L);
    set(CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);
    set(CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(size));
    set(CURLOPT_READFUNCTION, &callback<&Exchange::give_body>);
    set(CURLOPT_READDATA, this);
    // libcurl starts again by itself when a kept connection turns out to be closed.
    set(
        CURLOPT_SEEKFUNCTION, +[](void* self, curl_off_t offset, int) {
          static_cast<Exchange*>(self)->sent_ = offset;
          static_cast<Exchange*>(self)->unsent_ = {};
          return CURL_SEEKFUNC_OK;
        });
    set(CURLOPT_SEEKDATA, this);
  }

  /// An exception must not pass through C.
  template <std::size_t (Exchange::*method)(char*, std::size_t)>
  static std::size_t callback(char* data, std::size_t size, std::size_t count, void* pointer) {
    auto& self = *static_cast<Exchange*>(pointer);
    try {
      const std::size_t done = (self.*method)(data, size * count);
      self.last_activity_ = Clock::now();
      return done;
    } catch (...) {
      self.thrown_ = std::current_exception();
      return CURL_READFUNC_ABORT;  // The other callbacks treat it as a wrong count.
    }
  }

  std::size_t take_header(char* data, std::size_t size) {
    const std::string_view line(data, size);
    if (line.starts_with("HTTP/")) {
      reply_ = {.status = static_cast<int>(
                    parse_integer(line.substr(line.find(' ') + 1, 3)).value_or(0))};
    } else if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
      reply_.headers[lower_case(line.substr(0, colon))] = trim(line.substr(colon + 1));
    }
    return size;
  }

  std::size_t take_body(char* data, std::size_t size) {
    if (request_.receiver && reply_.ok()) {
      request_.receiver(reply_, {data, size});
    } else if (reply_.body.append(data, size).size() > kMaxKeptBody) {
      throw Fault(false, concat("the reply is larger than ", kMaxKeptBody, " bytes"));
    }
    return size;
  }

  std::size_t give_body(char* data, std::size_t size) {
    if (request_.body == nullptr || sent_ >= request_.body->size()) return 0;
    if (unsent_.empty()) unsent_ = request_.body->read(sent_);
    const std::size_t given = unsent_.copy(data, size);
    unsent_.remove_prefix(given);
    sent_ += given;
    return given;
  }

  const HttpRequest& request_;
  Url url_;
  HttpReply reply_;
  std::uint64_t sent_ = 0;
  std::string_view unsent_;
  TimePoint last_activity_ = Clock::now();
  std::exception_ptr thrown_;
  std::array<char, CURL_ERROR_SIZE> error_{};
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers_{nullptr, curl().slist_free_all};
  std::unique_ptr<CURL, void (*)(CURL*)> easy_{curl().easy_init(), curl().easy_cleanup};
};

}  // namespace

bool HttpReply::asks_for_retry() const {
  return status == 408 || status == 429 || (status >= 500 && status != 501);
}

std::string HttpReply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

// NOLINTNEXTLINE(bugprone-exception-escape): where there is a session, the library is loaded.
HttpClient::~HttpClient() {
  forget_sessions_after_fork();
  for (void* session : idle_sessions_) curl().multi_cleanup(session);
}

HttpReply HttpClient::send(const HttpRequest& request, Duration timeout) {
  check_cancelled();
  // After a failure the session is dropped, and its connection with it.
  std::unique_ptr<CURLM, CURLMcode (*)(CURLM*)> session(take_session(), curl().multi_cleanup);
  if (!session) throw std::bad_alloc();
  HttpReply reply =
      Exchange(request, environment_).run(session.get(), std::min(timeout / 2, kLongestSilence));
  const std::scoped_lock lock(mutex_);
  idle_sessions_.push_back(session.release());
  return reply;
}

void* HttpClient::take_session() {
  const std::scoped_lock lock(mutex_);
  forget_sessions_after_fork();
  if (idle_sessions_.empty()) return curl().multi_init();
  void* session = idle_sessions_.back();
  idle_sessions_.pop_back();
  return session;
}

void HttpClient::forget_sessions_after_fork() {
  // The connections are still the parent's: even closing one would write to it.
  if (process_ != ::getpid()) idle_sessions_.clear();
  process_ = ::getpid();
}

}  // namespace convoy::fs
