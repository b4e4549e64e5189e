#pragma once

#include "net/stream_server.h"
#include "ps/service.h"

namespace convoy::ps {

/// Answers the requests of one connection, one at a time. Any fault of a request becomes its reply.
class Caller {
 public:
  using CallPtr = std::shared_ptr<net::Call>;

  explicit Caller(Service& service) : service_(service) {}
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller();

  /// It may respond later, and from another thread. The call must keep this object alive.
  void answer(const CallPtr& call);

 private:
  /// Writes the fields of a reply, and may throw.
  using Fill = std::function<void(Writer)>;

  /// Returns false if the request has been answered, or has to wait for the client's last one.
  bool take_turn(const CallPtr& call, std::int64_t sequence);
  /// Sends the reply, and ends the client's turn if this call has it.
  void conclude(const CallPtr& call, const Fill& fill);
  void conclude_aside(const CallPtr& call, Fill fill);
  /// Runs `action`, and makes its exception the reply.
  void attempt(const CallPtr& call, const std::function<void()>& action);
  /// Counts a request that changes tables. Returns false if it must have no effect.
  bool may_change();

  void handshake(Reader& in, Writer out);
  void perform(Op op, Reader& in, const CallPtr& call);
  void pull(Reader& in, Writer out);
  void push(Reader& in, const CallPtr& call);
  /// Calls `action` once a running save has room for more changes.
  void when_save_allows(const CallPtr& call, const std::function<void()>& action);
  void shrink(Reader& in, const CallPtr& call);
  void barrier(Reader& in, const CallPtr& call);
  void begin_save(Reader& in, const CallPtr& call);
  void write_save(Reader& in, const CallPtr& call);
  void stage(Reader& in, const CallPtr& call);
  void restore(Reader& in, const CallPtr& call);
  void leave(const Reader& in);

  Service& service_;
  std::shared_ptr<Service::Session> session_;
  PulledRows pulled_;
  std::int64_t changes_told_ = 0;  ///< The count of unlogged changes in the last reply.
  bool has_turn_ = false;
  std::int64_t client_ = 0;
  Partition partition_;
  Greeting greeting_;
  std::optional<int> rank_;
  int trainers_ = 0;
  Duration timeout_ = 1min;
};

}  // namespace convoy::ps
