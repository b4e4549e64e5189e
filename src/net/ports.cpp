#include "net/ports.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <random>

#include "base/error.h"
#include "base/local_socket.h"

namespace convoy::net {
namespace {

std::pair<int, int> port_range(const Environment& environment) {
  const auto text = lookup(environment, "PORT_RANGE");
  if (!text) return {15000, 29000};
  const auto ends = split(*text, ':');
  const auto low = ends.size() == 2 ? parse_integer(ends[0]).value_or(0) : 0;
  const auto high = ends.size() == 2 ? parse_integer(ends[1]).value_or(0) : 0;
  if (low < 1 || high < low || high > UINT16_MAX) {
    fail_invalid("PORT_RANGE must be LOW:HIGH between 1 and 65535, not '", *text, "'");
  }
  return {static_cast<int>(low), static_cast<int>(high)};
}

bool is_free(int port) {
  // An IPv6 wildcard conflicts with users of either family.
  Fd probe(::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (probe) {
    const int off = 0;
    ::setsockopt(probe.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    const sockaddr_in6 any{.sin6_family = AF_INET6, .sin6_port = htons(port)};
    return ::bind(probe.get(), reinterpret_cast<const sockaddr*>(&any), sizeof any) == 0;
  }
  probe.reset(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!probe) fail_errno("cannot look for a free port");
  const sockaddr_in any{.sin_family = AF_INET, .sin_port = htons(port)};
  return ::bind(probe.get(), reinterpret_cast<const sockaddr*>(&any), sizeof any) == 0;
}

}  // namespace

PortReservation::PortReservation(std::size_t count, const Environment& environment) {
  const auto [low, high] = port_range(environment);
  const int span = high - low + 1;
  const int start = static_cast<int>(std::random_device()() % static_cast<unsigned>(span));
  for (int tried = 0; tried < span && ports_.size() < count; ++tried) {
    const int port = low + (start + tried) % span;
    Fd claim = claim_local_name(concat("convoy-port-", port));
    if (!claim || !is_free(port)) continue;
    ports_.push_back(port);
    claims_.push_back(std::move(claim));
  }
  if (ports_.size() < count) {
    fail(ErrorKind::kSystem, "found ", ports_.size(), " of ", count, " free ports in ", low, ':',
         high, ". Set PORT_RANGE=LOW:HIGH to a wider range");
  }
}

}  // namespace convoy::net
