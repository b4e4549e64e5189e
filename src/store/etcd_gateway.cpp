#include "store/etcd_gateway.h"

#include <sys/stat.h>

#include "base/error.h"
#include "base/json.h"

namespace convoy::store {
namespace {

using nlohmann::json;

constexpr std::size_t kMaxIdleConnections = 3;

// gRPC's status codes, as etcd's api/v3rpc/rpctypes/error.go uses them.
constexpr int kInvalidArgument = 3;
constexpr int kNotFound = 5;
constexpr int kPermissionDenied = 7;
constexpr int kUnauthenticated = 16;

bool mentions(const std::string& text, const char* phrase) {
  return text.find(phrase) != std::string::npos;
}

/// Changes when one of the files is rewritten or replaced, also behind a link.
std::string version_of(const net::TlsFiles& files) {
  std::string version;
  for (const std::string* path : {&files.authority, &files.certificate, &files.key}) {
    struct stat facts{};
    ::stat(path->c_str(), &facts);
    version += concat(facts.st_ino, ' ', facts.st_size, ' ', facts.st_ctim.tv_sec, ' ',
                      facts.st_ctim.tv_nsec, ' ');
  }
  return version;
}

}  // namespace

std::int64_t number_in(const json& object, const char* name) {
  const auto field = object.find(name);
  if (field == object.end()) return 0;
  return field->is_string() ? parse_integer(field->get<std::string>()).value_or(0)
                            : field->get<std::int64_t>();
}

EtcdGateway::EtcdGateway(net::Loop& loop, EtcdOptions options,
                         std::function<void(const Trouble&)> on_trouble,
                         std::function<void()> on_move)
    : loop_(loop),
      options_(std::move(options)),
      on_trouble_(std::move(on_trouble)),
      on_move_(std::move(on_move)),
      tls_files_version_(options_.tls ? version_of(*options_.tls) : ""),
      tls_(options_.tls ? net::load_tls(*options_.tls) : nullptr) {}

std::unique_ptr<net::HttpConnection> EtcdGateway::connect() {
  // A job may outlive its certificate, which is then renewed in place.
  if (std::string version = tls_ ? version_of(*options_.tls) : ""; version != tls_files_version_) {
    tls_files_version_ = std::move(version);
    try {
      tls_ = net::load_tls(*options_.tls);
      tls_error_.clear();
    } catch (const Error& error) {
      // The new certificate may be there before its key. The old pair serves until the next change.
      tls_error_ = error.what();
    }
  }
  return std::make_unique<net::HttpConnection>(loop_, options_.endpoints[current_], tls_);
}

std::vector<std::string> EtcdGateway::headers() const {
  // A member that has lost the cluster then fails at once, and ends its watches.
  std::vector<std::string> all{"Grpc-Metadata-Hasleader: true"};
  if (token_ && !token_->empty()) all.push_back("Authorization: " + *token_);
  return all;
}

void EtcdGateway::call(std::string path, const json& body, Done done) {
  attempt(calls_.emplace(calls_.end(), loop_, std::move(path), body.dump(), std::move(done)));
}

void EtcdGateway::attempt(CallRef call) {
  std::erase_if(idle_, [](const auto& connection) { return !connection->is_reusable(); });
  if (idle_.empty()) idle_.push_back(connect());
  call->connection = std::move(idle_.back());
  idle_.pop_back();
  call->endpoint = current_;
  call->logging_in = !options_.user.empty() && !token_;
  // Checking a password is slow by design, and must not count against a short lease.
  const Duration limit = options_.request_timeout + (call->logging_in ? 5s : 0s);
  call->deadline.after(limit, [this, call, limit] {
    give_up_endpoint(call, "no answer within " + seconds_text(limit));
  });

  const json credentials{{"name", options_.user}, {"password", options_.password}};
  call->connection->send(
      {.path = call->logging_in ? "/v3/auth/authenticate" : call->path,
       .headers = headers(),
       .body = call->logging_in ? json_text(credentials) : call->body,
       .on_end = [this, call](const net::HttpResult& result) { on_result(call, result); }});
}

void EtcdGateway::on_result(CallRef call, const net::HttpResult& result) {
  using enum net::HttpResult::Kind;
  if (result.kind == kUntrusted) {
    return fail(call, Trouble::Kind::kRejected,
                tls_error_.empty() ? result.text : concat(result.text, "; ", tls_error_));
  }
  if (result.kind == kNotSent && ++call->endpoints_tried < options_.endpoints.size()) {
    move_on_from(call->endpoint);
    return attempt(call);
  }
  if (result.kind != kAnswered) return give_up_endpoint(call, result.text);

  json body = json::parse(result.text, nullptr, false);
  if (!body.is_object()) {
    const auto cause = concat("HTTP ", result.status, ": ", trim(result.text).substr(0, 200));
    // A proxy in front of etcd may be out of order for a while; a wrong protocol stays wrong.
    return result.status / 100 == 4 ? fail(call, Trouble::Kind::kRejected, cause)
                                    : give_up_endpoint(call, cause);
  }
  if (call->endpoint == current_ && idle_.size() < kMaxIdleConnections)
    idle_.push_back(std::move(call->connection));
  try {
    if (result.status != 200 || body.contains("error")) {
      // A streaming call wraps its error in an object.
      const json& error =
          body.contains("error") && body["error"].is_object() ? body["error"] : body;
      return on_error(call, number_in(error, "code") | number_in(error, "grpc_code"),
                      error.value("message", ""));
    }
    if (call->logging_in) token_ = replace_all(replace_all(body.at("token"), "\r", ""), "\n", "");
  } catch (const json::exception& error) {
    return give_up_endpoint(call, concat("its answer is not etcd's: ", error.what()));
  }
  if (!call->logging_in) return finish(call, {Outcome::Kind::kDone, std::move(body)});
  call->has_logged_in = true;
  attempt(call);
}

void EtcdGateway::on_error(CallRef call, std::int64_t code, const std::string& message) {
  if (code == kNotFound && mentions(message, "lease"))
    return finish(call, {Outcome::Kind::kNoLease});
  if (call->logging_in && mentions(message, "authentication is not enabled")) {
    token_ = "";
    return attempt(call);
  }
  const bool stale_login = code == kUnauthenticated || mentions(message, "user name is empty") ||
                           mentions(message, "revision of auth store is old");
  if (stale_login && options_.user.empty()) {
    return fail(call, Trouble::Kind::kRejected, "it needs a user and a password. Give --etcd-user");
  }
  if (stale_login) {
    token_.reset();
    return call->has_logged_in ? fail(call, Trouble::Kind::kUnreachable, message) : attempt(call);
  }
  if (code == kInvalidArgument || code == kPermissionDenied)
    return fail(call, Trouble::Kind::kRejected, message);
  give_up_endpoint(call, message);
}

void EtcdGateway::move_on_from(std::size_t endpoint) {
  if (endpoint != current_) return;  // Another call has done so.
  current_ = (current_ + 1) % options_.endpoints.size();
  idle_.clear();
  on_move_();
}

void EtcdGateway::give_up_endpoint(CallRef call, const std::string& cause) {
  fail(call, Trouble::Kind::kUnreachable, cause);
}

void EtcdGateway::fail(CallRef call, Trouble::Kind kind, const std::string& cause) {
  move_on_from(call->endpoint);
  on_trouble_(
      {kind, concat("etcd at ", to_string(options_.endpoints[call->endpoint]), ": ", cause)});
  finish(call, {});
}

void EtcdGateway::finish(CallRef call, const Answer& answer) {
  const Done done = std::move(call->done);
  calls_.erase(call);
  try {
    done(answer);
  } catch (const json::exception&) {
    done({});
  }
}

std::unique_ptr<net::HttpConnection> EtcdGateway::open_stream(
    std::string path, const json& body, std::function<void(const std::string&)> on_line,
    std::function<void()> on_end) {
  auto connection = connect();
  connection->send({std::move(path), headers(), body.dump(), std::move(on_line),
                    [on_end = std::move(on_end)](const net::HttpResult&) { on_end(); }});
  return connection;
}

}  // namespace convoy::store
