#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace convoy::net {

struct Endpoint {
  std::string host;  ///< A name or an address; IPv6 without brackets.
  int port = 0;

  bool operator==(const Endpoint&) const = default;
};

/// Reads HOST, HOST:PORT, [V6] or [V6]:PORT. Without a default, the port is required.
Endpoint parse_endpoint(std::string_view text, std::optional<int> default_port = std::nullopt);
std::string to_string(const Endpoint& endpoint);

bool is_numeric(const std::string& host);
bool is_loopback(const std::string& address);

/// The numeric addresses of `host`, IPv4 first. Empty if it is unknown. This may block on DNS.
std::vector<std::string> resolve(const std::string& host);

/// Whether `address` is loopback or belongs to an interface of this machine.
bool is_own_address(const std::string& address);

/// The address from which this machine reaches `address`, by its routing table. Nothing is sent.
std::optional<std::string> source_address_for(const std::string& address);

/// The address of the interface with the default route, or else of the first that is no loopback.
std::optional<std::string> outward_address();

/// The name of the interface that has `address`.
std::optional<std::string> interface_of(const std::string& address);

/// Whether something accepts connections at the endpoint within a second.
bool accepts_connections(const Endpoint& endpoint);

}  // namespace convoy::net
