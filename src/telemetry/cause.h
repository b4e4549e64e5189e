#pragma once

#include <string>
#include <string_view>

#include "base/clock.h"

namespace convoy::telemetry {

/// How long to hold back a failure that blames a peer, so that the peer's own failure can appear.
inline constexpr Duration kWaitForCause = 2s;

/// Whether a worker's error output says that a peer went away. Such a worker is a *bystander*, not
/// the cause, though it often exits first: the peer closes its sockets before it prints its error.
bool blames_a_peer(std::string_view error_excerpt);

/// Returns the last Python traceback if it is near the end of `output`, and else the last lines.
std::string error_excerpt(std::string_view output);

}  // namespace convoy::telemetry
