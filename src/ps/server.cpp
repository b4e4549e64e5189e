#include "ps/server.h"

#include "base/system.h"
#include "ps/caller.h"

namespace convoy::ps {

Server::Server(const net::Endpoint& address, std::string token, ServiceOptions options)
    : threads_(options.threads > 0 ? options.threads : usable_cpu_count()),
      service_(std::move(options), {threads_,
                                    [this](int count, const std::function<void()>& action) {
                                      streams_.post_to_others(count, action);
                                    }}),
      streams_(address, {.token = std::move(token),
                         .max_frame_bytes = kMaxFrameBytes,
                         .max_connections = kMaxConnections,
                         .threads = threads_,
                         .make_handler =
                             [this] {
                               return [caller = std::make_shared<Caller>(service_)](
                                          const Caller::CallPtr& call) { caller->answer(call); };
                             },
                         .refuse = write_failure,
                         .tick = [this] { service_.tick(); }}) {
  streams_.start();
}

// NOLINTNEXTLINE(bugprone-exception-escape): joining a running thread does not fail.
Server::~Server() {
  streams_.stop();
  service_.stop();
}

}  // namespace convoy::ps
