#include "store/remote_store.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace convoy::store {
namespace {

constexpr Duration kFirstRetry = 5ms;
constexpr Duration kSlowestRetry = 250ms;
constexpr Duration kSlowestPing = 20s;  // Well within the server's limit on silence.
constexpr std::size_t kMaxReplyBytes = std::size_t{32} << 20;

}  // namespace

RemoteStore::RemoteStore(net::Loop& loop, net::Endpoint address, std::string token,
                         Duration patience)
    : loop_(loop),
      address_(std::move(address)),
      options_{
          .token = std::move(token), .max_payload = kMaxReplyBytes, .silence_timeout = patience},
      retry_delay_(kFirstRetry),
      timer_(loop) {
  connect();
}

void RemoteStore::connect() {
  connection_ = std::make_unique<net::Connection>(loop_, address_, options_);
  connection_->start(
      {.on_open = [this] { on_open(); },
       .on_frame = [this](const std::string& frame) { on_reply(decode_reply(frame)); },
       .on_close = [this](const net::Closure& closure) { on_close(closure); }});
}

void RemoteStore::on_open() {
  open_ = was_ever_open_ = true;
  retry_delay_ = kFirstRetry;
  std::erase_if(watches_, [](const auto& entry) { return entry.second.watcher.expired(); });
  for (const auto& [id, watching] : watches_) {
    connection_->send(
        encode(Request{.kind = Request::Kind::kWatch, .id = id, .prefix = watching.prefix}));
  }
  for (const auto& [id, pending] : pending_) connection_->send(pending.message);
  keep_alive();
}

void RemoteStore::keep_alive() {
  timer_.after(std::min(options_.silence_timeout / 2, kSlowestPing), [this] {
    connection_->send(encode(Request{}));
    keep_alive();
  });
}

void RemoteStore::on_reply(const Reply& reply) {
  if (!reply.refusal.empty()) report({Trouble::Kind::kRejected, reply.refusal});
  if (const auto answered = pending_.extract(reply.id)) {
    answered.mapped().done(reply.outcome);
  } else if (const auto found = watches_.find(reply.id); found != watches_.end()) {
    if (const auto watcher = found->second.watcher.lock()) return (*watcher)(reply.update);
    watches_.erase(found);
    connection_->send(encode(Request{.kind = Request::Kind::kUnwatch, .value = reply.id}));
  }
}

void RemoteStore::on_close(const net::Closure& closure) {
  open_ = false;
  connection_.reset();
  timer_.after(retry_delay_, [this] { connect(); });
  retry_delay_ = std::min(retry_delay_ * 3 / 2, kSlowestRetry);

  auto kind = Trouble::Kind::kUnreachable;
  if (closure.kind == net::Closure::Kind::kRejected) kind = Trouble::Kind::kRejected;
  if (closure.kind == net::Closure::Kind::kRefused && was_ever_open_) kind = Trouble::Kind::kGone;
  report({kind, concat("the store at ", to_string(address_), ": ", closure.reason)});
  for (const auto& [id, pending] : std::exchange(pending_, {})) pending.done({});
}

void RemoteStore::send(Request request, Done done) {
  request.id = ++last_id_;
  // Until a connection opens or fails, the request waits here.
  const Pending& pending = pending_[request.id] = {encode(request), std::move(done)};
  if (open_) connection_->send(pending.message);
}

void RemoteStore::commit(const Transaction& transaction, Done done) {
  send({.kind = Request::Kind::kCommit, .transaction = transaction}, std::move(done));
}

void RemoteStore::grant(Duration ttl, Done done) {
  send({.kind = Request::Kind::kGrant, .value = ttl / 1ms}, std::move(done));
}

void RemoteStore::refresh(LeaseId lease, Done done) {
  send({.kind = Request::Kind::kRefresh, .value = lease}, std::move(done));
}

void RemoteStore::revoke(LeaseId lease, Done done) {
  send({.kind = Request::Kind::kRevoke, .value = lease}, std::move(done));
}

Store::Watch RemoteStore::watch(const std::string& prefix, Watcher watcher) {
  auto owned = std::make_shared<Watcher>(std::move(watcher));
  watches_[++last_id_] = {prefix, owned};
  if (open_) {
    connection_->send(
        encode(Request{.kind = Request::Kind::kWatch, .id = last_id_, .prefix = prefix}));
  }
  return owned;
}

}  // namespace convoy::store
