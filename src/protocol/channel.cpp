#include "protocol/channel.h"

#include "base/environment.h"
#include "base/error.h"
#include "base/local_socket.h"

namespace convoy::protocol {

bool send(const Fd& socket, const Message& message, const std::vector<int>& descriptors) {
  return send_local(socket.get(), encode(message), descriptors);
}

std::optional<Received> receive(const Fd& socket) {
  std::optional<LocalMessage> raw = receive_local(socket.get());
  std::optional<Message> message = raw ? decode(raw->bytes) : std::nullopt;
  if (!message) return std::nullopt;
  return Received{std::move(*message), std::move(raw->descriptors)};
}

Fd report(const Message& message, const std::vector<int>& descriptors) {
  const Environment environment = current_environment();
  const auto name = lookup(environment, kChannelVariable);
  Fd socket = name ? connect_local(*name) : Fd();
  if (!socket) return {};
  // Launchers of version 1 do not set the variable, and would ignore every message.
  if (const int theirs = lookup_integer(environment, kVersionVariable).value_or(1);
      theirs != kVersion) {
    fail(ErrorKind::kMismatch, version_mismatch(theirs, kVersion));
  }
  return send(socket, message, descriptors) ? std::move(socket) : Fd();
}

std::string version_mismatch(int of_launcher, int of_library) {
  return concat("the launcher speaks version ", of_launcher, " of Convoy's protocol, and the ",
                "program's library version ", of_library,
                ". Start the job with the `convoy` that was installed with that library");
}

}  // namespace convoy::protocol
