#include "store/server.h"

#include <algorithm>

#include "base/error.h"

namespace convoy::store {

Server::Server(net::Loop& loop, LocalStore& store, net::ConnectionOptions options,
               std::function<void(const std::string&)> on_rejected)
    : loop_(loop),
      store_(store),
      options_(std::move(options)),
      on_rejected_(std::move(on_rejected)) {}

std::optional<int> Server::listen(const net::Endpoint& address) {
  auto listener = net::Listener::open(loop_, address, options_,
                                      [this](auto connection) { admit(std::move(connection)); });
  if (!listener) return std::nullopt;
  listeners_.push_back(std::move(listener));
  return listeners_.back()->port();
}

void Server::admit(std::unique_ptr<net::Connection> connection) {
  if (clients_.size() >= kMaxClients) return;
  const auto client = clients_.insert(clients_.end(), Client{std::move(connection)});
  client->connection->start(
      {.on_frame = [this,
                    client](const std::string& frame) { serve(*client, decode_request(frame)); },
       .on_close = [this, client](const net::Closure& closure) { dismiss(client, closure); }});
}

void Server::serve(Client& client, const Request& request) {
  if (request.kind == Request::Kind::kWatch) return start_watch(client, request);
  Reply reply{.id = request.id};
  try {
    reply.outcome = store_.apply([&](Table& table) { return change(client, request, table); });
  } catch (const Error& error) {
    reply.refusal = error.what();
  }
  client.connection->send(encode(reply));
}

void Server::start_watch(Client& client, const Request& request) {
  if (client.watches.size() >= kMaxWatchesPerClient || request.prefix.size() > kMaxKeyBytes) {
    fail_invalid("a client asked for too many watches, or for too long a prefix");
  }
  client.watches[request.id] =
      store_.watch(request.prefix, [&client, id = request.id](auto& update) {
        client.connection->send(encode(Reply{.id = id, .update = update}));
      });
}

Outcome Server::change(Client& client, const Request& request, Table& table) {
  switch (request.kind) {
    case Request::Kind::kCommit:
      return table.commit(request.transaction);
    case Request::Kind::kGrant: {
      // The client replaced its oldest lease long ago, so that lease is left to expire.
      if (client.leases.size() >= kMaxLeasesPerClient) client.leases.erase(client.leases.begin());
      const std::chrono::milliseconds ttl(std::clamp<std::int64_t>(request.value, 0, INT32_MAX));
      const Outcome outcome = table.grant(ttl, Clock::now());
      client.leases.insert(outcome.value);
      return outcome;
    }
    case Request::Kind::kRefresh: {
      const Outcome outcome = table.refresh(request.value, Clock::now());
      if (outcome.kind == Outcome::Kind::kDone && client.leases.size() < kMaxLeasesPerClient &&
          client.leases.insert(request.value).second) {
        // Its client has reconnected. The end of the old connection must not end the lease.
        for (Client& other : clients_) {
          if (&other != &client) other.leases.erase(request.value);
        }
      }
      return outcome;
    }
    case Request::Kind::kRevoke:
      client.leases.erase(request.value);
      return table.revoke(request.value);
    case Request::Kind::kUnwatch:
      client.watches.erase(request.value);
      break;
    case Request::Kind::kPing:
    case Request::Kind::kWatch:
      break;
  }
  return {Outcome::Kind::kDone};
}

void Server::dismiss(std::list<Client>::iterator client, const net::Closure& closure) {
  if (closure.kind == net::Closure::Kind::kEnded) {
    for (const LeaseId lease : client->leases) {
      store_.apply([&](Table& table) { return table.revoke(lease); });
    }
  } else if (closure.kind == net::Closure::Kind::kRejected) {
    on_rejected_(
        concat("turned away a node at ", client->connection->peer_address(), ": ", closure.reason));
  }
  clients_.erase(client);
}

}  // namespace convoy::store
