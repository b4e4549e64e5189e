#include "store/etcd_store.h"

#include <openssl/evp.h>

#include <utility>

#include "base/text.h"
#include "store/etcd_gateway.h"

namespace convoy::store {
namespace {

using nlohmann::json;
using Answer = EtcdGateway::Answer;
using enum Outcome::Kind;

constexpr Duration kWatchRetry = 100ms;

unsigned char* bytes_of(std::string& text) { return reinterpret_cast<unsigned char*>(text.data()); }

std::string to_base64(std::string bytes) {
  std::string text((bytes.size() + 2) / 3 * 4 + 1, '\0');
  text.resize(::EVP_EncodeBlock(bytes_of(text), bytes_of(bytes), static_cast<int>(bytes.size())));
  return text;
}

std::string from_base64(std::string text) {
  std::string bytes(text.size(), '\0');
  const int size =
      ::EVP_DecodeBlock(bytes_of(bytes), bytes_of(text), static_cast<int>(text.size()));
  const int padding = (text.ends_with('=') ? 1 : 0) + (text.ends_with("==") ? 1 : 0);
  bytes.resize(std::max(size - padding, 0));
  return bytes;
}

/// One key, or all that begin with it: up to the first string that no longer does.
json range_of(const std::string& key, bool as_prefix) {
  if (!as_prefix) return {{"key", to_base64(key)}};
  std::string end = key.substr(0, key.find_last_not_of('\xff') + 1);
  if (!end.empty()) ++end.back();
  const std::string zero(1, '\0');
  return {{"key", to_base64(key.empty() ? zero : key)},
          {"range_end", to_base64(end.empty() ? zero : end)}};
}

Change change_of(const json& entry, bool erased) {
  Change change{.key = from_base64(entry.at("key")), .revision = number_in(entry, "mod_revision")};
  if (!erased) change.value = from_base64(entry.value("value", ""));
  return change;
}

/// Reads a prefix, then follows it from the next revision. After a break it resumes where it was,
/// and it reads afresh where that history is compacted or belongs to another cluster.
class EtcdWatch : public std::enable_shared_from_this<EtcdWatch> {
 public:
  EtcdWatch(net::Loop& loop, EtcdGateway& gateway, std::string prefix, Store::Watcher watcher)
      : gateway_(gateway), prefix_(std::move(prefix)), watcher_(std::move(watcher)), retry_(loop) {}

  void read() {
    gateway_.call("/v3/kv/range", range_of(prefix_, true),
                  [weak = weak_from_this()](const Answer& answer) {
                    if (const auto self = weak.lock()) self->on_snapshot(answer);
                  });
  }

  void move_on() {
    if (stream_) follow();
  }

 private:
  void on_snapshot(const Answer& answer) {
    if (answer.kind != kDone) return retry_.after(kWatchRetry, [this] { read(); });
    Update update{.is_snapshot = true};
    for (const json& entry : answer.body.value("kvs", json::array()))
      update.changes.push_back(change_of(entry, false));
    const json& header = answer.body.at("header");
    update.continues = is_same_history(header) && !std::exchange(rewound_, false);
    seen_ = number_in(header, "revision");
    cluster_ = header.value("cluster_id", "");
    follow();
    watcher_(update);
  }

  [[nodiscard]] bool is_same_history(const json& header) const {
    return header.value("cluster_id", "") == cluster_ && number_in(header, "revision") >= seen_;
  }

  void follow() {
    json request = range_of(prefix_, true);
    request["start_revision"] = concat(seen_ + 1);
    stream_ = gateway_.open_stream(
        "/v3/watch", {{"create_request", request}},
        [this](const std::string& line) { shared_from_this()->on_line(line); },
        [this] { resume_later(); });
  }

  /// A plain request goes first: it finds an endpoint that works, and renews the login.
  void resume_later() {
    stream_.reset();
    retry_.after(kWatchRetry, [this] {
      json probe = range_of(prefix_, true);
      probe["count_only"] = true;
      gateway_.call("/v3/kv/range", probe, [weak = weak_from_this()](const Answer& answer) {
        if (const auto self = weak.lock())
          answer.kind == kDone ? self->follow() : self->resume_later();
      });
    });
  }

  void on_line(const std::string& line) {
    Update update;
    try {
      const json message = json::parse(line);
      const json& result = message.at("result");
      const json header = result.value("header", json::object());
      const bool compacted = number_in(result, "compact_revision") != 0;
      if (!compacted && result.value("canceled", false)) return resume_later();
      // The header of a notice of compaction need not have a revision.
      if (compacted || !is_same_history(header)) {
        rewound_ = !compacted;
        stream_.reset();
        return retry_.after(kWatchRetry, [this] { read(); });
      }
      for (const json& event : result.value("events", json::array())) {
        update.changes.push_back(change_of(event.at("kv"), event.value("type", "PUT") == "DELETE"));
      }
    } catch (const json::exception&) {  // An error, in place of a result.
      return resume_later();
    }
    if (update.changes.empty()) return;
    seen_ = update.changes.back().revision;
    watcher_(update);
  }

  EtcdGateway& gateway_;
  std::string prefix_;
  Store::Watcher watcher_;
  net::Timer retry_;
  std::unique_ptr<net::HttpConnection> stream_;
  Revision seen_ = 0;
  std::string cluster_;
  bool rewound_ = false;
};

class EtcdStore : public Store {
 public:
  EtcdStore(net::Loop& loop, EtcdOptions options)
      : loop_(loop),
        gateway_(
            loop, std::move(options), [this](const Trouble& trouble) { report(trouble); },
            [this] { move_watches(); }) {}

  void commit(const Transaction& transaction, Done done) override {
    json request{
        {"compare", json::array()}, {"success", json::array()}, {"failure", json::array()}};
    for (const auto& guard : transaction.guards) {
      request["compare"].push_back({{"key", to_base64(guard.key)},
                                    {"target", "MOD"},
                                    {"result", "EQUAL"},
                                    {"mod_revision", concat(guard.revision)}});
    }
    for (const auto& erase : transaction.erases) {
      request["success"].push_back(
          {{"request_delete_range", range_of(erase.key, erase.as_prefix)}});
    }
    for (const auto& put : transaction.puts) {
      request["success"].push_back({{"request_put",
                                     {{"key", to_base64(put.key)},
                                      {"value", to_base64(put.value)},
                                      {"lease", concat(put.lease)}}}});
    }
    if (!transaction.guards.empty()) {
      request["failure"].push_back({{"request_range", range_of(transaction.guards[0].key, false)}});
    }
    call("/v3/kv/txn", request, std::move(done), [](const json& body) {
      if (body.value("succeeded", false))
        return Outcome{kDone, number_in(body.at("header"), "revision")};
      const json found =
          body.at("responses").at(0).at("response_range").value("kvs", json::array());
      return Outcome{kConflict, found.empty() ? 0 : number_in(found.at(0), "mod_revision")};
    });
  }

  void grant(Duration ttl, Done done) override {
    call("/v3/lease/grant", {{"TTL", std::chrono::ceil<std::chrono::seconds>(ttl).count()}},
         std::move(done), [](const json& body) {
           const LeaseId lease = number_in(body, "ID");
           return Outcome{lease != 0 ? kDone : kUnknown, lease};
         });
  }

  void refresh(LeaseId lease, Done done) override {
    // A lease that has ended is no error here: it is answered with no time to live.
    call("/v3/lease/keepalive", {{"ID", concat(lease)}}, std::move(done), [](const json& body) {
      return Outcome{number_in(body.at("result"), "TTL") > 0 ? kDone : kNoLease};
    });
  }

  void revoke(LeaseId lease, Done done) override {
    call("/v3/lease/revoke", {{"ID", concat(lease)}}, std::move(done),
         [](const json&) { return Outcome{kDone}; });
  }

  Watch watch(const std::string& prefix, Watcher watcher) override {
    const auto watch = std::make_shared<EtcdWatch>(loop_, gateway_, prefix, std::move(watcher));
    std::erase_if(watches_, [](const auto& known) { return known.expired(); });
    watches_.push_back(watch);
    watch->read();
    return watch;
  }

 private:
  void call(const char* path, const json& request, Done done, Outcome (*read)(const json&)) {
    gateway_.call(path, request, [done = std::move(done), read](const Answer& answer) {
      done(answer.kind == kDone ? read(answer.body) : Outcome{answer.kind});
    });
  }

  void move_watches() {
    for (const auto& known : watches_) {
      if (const auto watch = known.lock()) watch->move_on();
    }
  }

  net::Loop& loop_;
  EtcdGateway gateway_;
  std::vector<std::weak_ptr<EtcdWatch>> watches_;
};

}  // namespace

std::unique_ptr<Store> open_etcd(net::Loop& loop, EtcdOptions options) {
  return std::make_unique<EtcdStore>(loop, std::move(options));
}

}  // namespace convoy::store
