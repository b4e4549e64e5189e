#pragma once

// The channel on which a worker reports to its launcher: a Unix socket of its own, named in
// CONVOY_CHANNEL, that carries one JSON object a message.

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace convoy::events {

inline constexpr const char* kChannelVariable = "CONVOY_CHANNEL";

/// A longer field keeps its end, where a traceback has its cause.
inline constexpr std::size_t kMaxFieldBytes = std::size_t{8} << 10;

/// The worker has joined its process group. Fields: rank, world_size, device.
inline constexpr const char* kJoined = "joined";
/// The worker is about to end with an error. Field: traceback.
inline constexpr const char* kFailing = "failing";

struct Event {
  std::string type;
  std::map<std::string, std::string> fields;

  bool operator==(const Event&) const = default;
};

std::string encode(const Event& event);

/// Nothing if `message` is not an event of a version that this build knows.
std::optional<Event> decode(std::string_view message);

/// Sends the event to this process's launcher. Returns false where there is none to take it.
bool report(const Event& event);

}  // namespace convoy::events
