#include "net/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <memory>

#include "base/error.h"
#include "base/fd.h"

namespace convoy::net {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

AddressList look_up(const std::string& host, int port, int flags) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list) != 0) list = nullptr;
  return {list, ::freeaddrinfo};
}

std::string numeric_text(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  ::getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

bool is_ipv4(const std::string& address) { return address.find(':') == std::string::npos; }

struct Interface {
  std::string name;
  std::string address;
};

std::vector<Interface> interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) fail_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, ::freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    if (entry->ifa_addr->sa_family == AF_INET || entry->ifa_addr->sa_family == AF_INET6) {
      found.push_back({entry->ifa_name, numeric_text(entry->ifa_addr)});
    }
  }
  return found;
}

std::string default_route_interface() {
  for (const auto& line : split(read_file("/proc/net/route").value_or(""), '\n')) {
    const auto fields = split(line, '\t');
    if (fields.size() > 1 && fields[1] == "00000000") return fields[0];
  }
  return {};
}

}  // namespace

Endpoint parse_endpoint(std::string_view text, std::optional<int> default_port) {
  text = trim(text);
  std::string_view host = text;
  std::optional<std::string_view> port_text;
  if (const auto close = text.find(']'); text.starts_with('[') && close != std::string_view::npos) {
    host = text.substr(1, close - 1);
    if (close + 1 < text.size()) port_text = text[close + 1] == ':' ? text.substr(close + 2) : "";
  } else if (std::ranges::count(text, ':') == 1) {
    host = text.substr(0, text.find(':'));
    port_text = text.substr(text.find(':') + 1);
  }
  const bool well_formed = std::ranges::all_of(host, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_' || c == ':' || c == '%';
  });
  const std::int64_t port =
      port_text ? parse_integer(*port_text).value_or(-1) : default_port.value_or(-1);
  if (host.empty() || !well_formed || port < 0 || port > UINT16_MAX ||
      (host.find(':') != std::string_view::npos && !is_numeric(std::string(host)))) {
    fail_invalid("'", text, "' is not HOST:PORT, with a port up to 65535");
  }
  return {std::string(host), static_cast<int>(port)};
}

std::string to_string(const Endpoint& endpoint) {
  return is_ipv4(endpoint.host) ? concat(endpoint.host, ':', endpoint.port)
                                : concat('[', endpoint.host, "]:", endpoint.port);
}

bool is_numeric(const std::string& host) { return look_up(host, 0, AI_NUMERICHOST) != nullptr; }

bool is_loopback(const std::string& address) {
  return address == "::1" || address == "localhost" ||
         (address.starts_with("127.") && is_numeric(address));
}

std::vector<std::string> resolve(const std::string& host) {
  std::vector<std::string> addresses;
  const AddressList list = look_up(host, 0, 0);
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    const std::string address = numeric_text(entry->ai_addr);
    if (std::ranges::count(addresses, address) == 0) addresses.push_back(address);
  }
  std::ranges::stable_sort(addresses, std::greater(), is_ipv4);
  return addresses;
}

bool is_own_address(const std::string& address) {
  return is_loopback(address) || interface_of(address).has_value();
}

std::optional<std::string> source_address_for(const std::string& address) {
  const AddressList target = look_up(address, 1, AI_NUMERICHOST);
  if (!target) return std::nullopt;
  const Fd probe(::socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage source{};
  socklen_t size = sizeof source;
  if (::connect(probe.get(), target->ai_addr, target->ai_addrlen) != 0 ||
      ::getsockname(probe.get(), reinterpret_cast<sockaddr*>(&source), &size) != 0) {
    return std::nullopt;
  }
  return numeric_text(reinterpret_cast<const sockaddr*>(&source));
}

std::optional<std::string> outward_address() {
  const std::string preferred = default_route_interface();
  std::optional<std::string> fallback;
  for (const auto& interface : interfaces()) {
    if (!is_ipv4(interface.address) || is_loopback(interface.address)) continue;
    if (interface.name == preferred) return interface.address;
    if (!fallback) fallback = interface.address;
  }
  return fallback;
}

std::optional<std::string> interface_of(const std::string& address) {
  for (const auto& interface : interfaces()) {
    if (interface.address == address) return interface.name;
  }
  return std::nullopt;
}

bool accepts_connections(const Endpoint& endpoint) {
  const AddressList list = look_up(endpoint.host, endpoint.port, 0);
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    const Fd probe(::socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const timeval limit{.tv_sec = 1, .tv_usec = 0};
    ::setsockopt(probe.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    if (::connect(probe.get(), entry->ai_addr, entry->ai_addrlen) == 0) return true;
  }
  return false;
}

}  // namespace convoy::net
