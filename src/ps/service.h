#pragma once

// A server without its sockets: requests go in, replies come out.

#include "base/environment.h"
#include "ps/trainer_sync.h"

namespace convoy::ps {

struct ServiceOptions {
  std::optional<std::uint64_t> memory_limit;
  /// How long a trainer without a connection is still waited for.
  Duration grace = 5s;
  /// Opens a client's directory of saves.
  std::function<checkpoint::Directory(const std::string&)> open = [](const std::string& url) {
    return checkpoint::Directory(url, current_environment());
  };
};

class Service {
 public:
  /// How many clients' last replies are remembered, beside those that are connected.
  static constexpr std::size_t kMaxSessions = 16384;

  explicit Service(ServiceOptions options);

  TrainerSync& sync() { return sync_; }
  TableRegistry& registry() { return registry_; }

  /// One connection, for its thread.
  class Caller {
   public:
    explicit Caller(Service& service) : service_(service) {}
    Caller(const Caller&) = delete;
    Caller& operator=(const Caller&) = delete;
    ~Caller();

    /// Any fault of the request becomes the reply.
    void answer(const net::Frame& request, net::Frame& reply);
    [[nodiscard]] Duration timeout() const { return timeout_; }

   private:
    friend class Service;
    struct Session {
      std::mutex mutex;
      std::int64_t sequence = 0;
      std::string reply;
    };

    void handshake(Reader& in, Writer out);
    void perform(Op op, Reader& in, Writer out);
    void pull(Reader& in, Writer out);
    void push(Reader& in);
    void leave(const Reader& in);
    void save(Reader& in, Writer out);
    void stage(Reader& in, Writer out);

    Service& service_;
    std::shared_ptr<Session> session_;
    std::int64_t client_ = 0;
    Partition partition_;
    std::optional<int> rank_;
    Duration timeout_ = 1min;
  };

 private:
  std::shared_ptr<Caller::Session> admit(std::int64_t client, Partition partition);
  /// Returns whether the last loop was another client's, for the same directory.
  bool begin_loop(std::int64_t client, const std::string& directory);

  ServiceOptions options_;
  std::string incarnation_;
  TableRegistry registry_;
  TrainerSync sync_;
  std::mutex mutex_;
  std::optional<Partition> partition_;  ///< As the first client said.
  std::map<std::int64_t, std::shared_ptr<Caller::Session>> sessions_;
  std::pair<std::int64_t, std::string> last_loop_;
};

}  // namespace convoy::ps
