#pragma once

#include <string>
#include <string_view>

#include "base/clock.h"

namespace convoy::telemetry {

/// How long a failure that only follows from another waits for that other one to show.
inline constexpr Duration kWaitForCause = 2s;

/// Whether a worker's last words say that a peer went away. Such a worker is a bystander, though it
/// often ends before the peer does: the peer closes its sockets first and prints its error after.
bool blames_a_peer(std::string_view error_excerpt);

/// The last Python traceback in `output` if that ends near its end, or else its last lines.
std::string error_excerpt(std::string_view output);

}  // namespace convoy::telemetry
