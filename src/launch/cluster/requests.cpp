#include "launch/cluster/requests.h"

#include "base/json.h"
#include "base/system.h"

namespace convoy::launch {
namespace {

/// The lease outlasts the request by this much, so that a last answer is not erased unseen.
constexpr Duration kLeaseMargin = 2s;

struct StoredRequest {
  NodeRequest::Kind kind = NodeRequest::Kind::kNothing;
  std::string body;
  std::string id;
  store::LeaseId lease = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StoredRequest, kind, body, id, lease)

std::optional<StoredRequest> decode_request(const std::string& text) {
  const std::optional<StoredRequest> request = parse_json<StoredRequest>(text);
  return request && request->id.size() < store::kMaxKeyBytes / 2 ? request : std::nullopt;
}

}  // namespace

Inquiry::Inquiry(net::Loop& loop, store::Store& store, JobKeys keys, NodeRequest request,
                 Options options)
    : store_(store),
      keys_(std::move(keys)),
      options_(std::move(options)),
      id_(random_hex(16)),
      timer_(loop) {
  store_.grant(options_.timeout + kLeaseMargin,
               while_alive([this, request = std::move(request)](store::Outcome outcome) {
                 if (outcome.kind == store::Outcome::Kind::kDone) {
                   lease_ = outcome.value;
                   return send(request);
                 }
                 *is_over_ = true;
                 options_.on_sent(outcome.kind);
               }));
}

store::Store::Done Inquiry::while_alive(store::Store::Done done) {
  return [alive = std::weak_ptr(is_over_), done = std::move(done)](store::Outcome outcome) {
    if (!alive.expired()) done(outcome);
  };
}

void Inquiry::send(const NodeRequest& request) {
  const std::string folder = concat(keys_.answers, id_, '/');
  watch_ = store_.watch(folder, [this, folder](const store::Update& update) {
    for (const store::Change& change : update.changes) {
      if (change.value) answers_[change.key.substr(folder.size())] = *change.value;
    }
    if (was_sent_ && !has_ended_ && options_.is_enough(answers_))
      timer_.after(0s, [this] { end(); });
  });
  const std::string key = keys_.requests + (options_.name.empty() ? id_ : options_.name);
  nlohmann::json value = StoredRequest{request.kind, request.body, id_, lease_};
  value["version"] = 1;
  store_.commit({.guards = {{key, 0}}, .puts = {{key, value.dump(), lease_}}},
                while_alive([this](store::Outcome outcome) {
                  was_sent_ = outcome.kind == store::Outcome::Kind::kDone;
                  options_.on_sent(outcome.kind);
                  const bool waits = was_sent_ && !options_.is_enough(answers_);
                  timer_.after(waits ? options_.timeout : 0s, [this] { end(); });
                }));
}

void Inquiry::end() {
  has_ended_ = true;
  watch_.reset();
  if (was_sent_) options_.on_end(answers_);
  store_.revoke(lease_, while_alive([this](store::Outcome) { *is_over_ = true; }));
}

void Responder::on_update(const store::Update& update) {
  for (const store::Change& change : update.changes) {
    if (!change.key.starts_with(keys_.requests)) continue;
    if (!change.value) {
      seen_.erase(change.key);
      continue;
    }
    // A watch that starts anew repeats the requests that are still there.
    if (std::exchange(seen_[change.key], change.revision) == change.revision) continue;
    const std::optional<StoredRequest> request = decode_request(*change.value);
    if (!request) continue;
    handler_({request->kind, request->body},
             [this, key = concat(keys_.answers, request->id, '/', node_id_),
              lease = request->lease](std::string answer) {
               store_.commit({.puts = {{key, std::move(answer), lease}}}, [](store::Outcome) {});
             });
  }
}

}  // namespace convoy::launch
