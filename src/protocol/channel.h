#pragma once

// How messages travel. The launcher listens on one Unix socket for each worker, and the worker
// opens a new connection for each message. Only a message that is answered keeps its connection.

#include "base/fd.h"
#include "protocol/messages.h"

namespace convoy::protocol {

/// The variables in which the launcher passes the socket's name and its own kVersion to each
/// worker.
inline constexpr const char* kChannelVariable = "CONVOY_CHANNEL";
inline constexpr const char* kVersionVariable = "CONVOY_PROTOCOL";

struct Received {
  Message message;
  std::vector<Fd> descriptors;

  /// Returns null for a message of another type.
  template <typename Type>
  [[nodiscard]] const Type* as() const {
    return std::get_if<Type>(&message);
  }
  template <typename Type>
  [[nodiscard]] bool is() const {
    return std::holds_alternative<Type>(message);
  }
};

/// Returns false if the other side is gone.
bool send(const Fd& socket, const Message& message, const std::vector<int>& descriptors = {});

/// Waits for the next message. Returns nothing once the other side has closed the connection, or
/// has sent something that is no message.
std::optional<Received> receive(const Fd& socket);

/// Sends a message to this process's launcher, and returns the connection for an answer. Without a
/// launcher it returns an empty Fd. Throws if the launcher speaks another version.
Fd report(const Message& message, const std::vector<int>& descriptors = {});

/// Returns the error text that either side prints when the versions differ.
std::string version_mismatch(int of_launcher, int of_library);

}  // namespace convoy::protocol
