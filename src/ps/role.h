#pragma once

// A process's part in a job with parameter servers, by the launcher's variables, which are
// Paddle's.

#include <convoy/ps_options.h>

#include "base/environment.h"
#include "net/address.h"

namespace convoy::ps {

bool is_server(const Environment& environment);

/// Where this server listens.
net::Endpoint own_endpoint(const Environment& environment);

/// None in a job without servers.
std::vector<std::string> listed_servers(const Environment& environment);

/// Empty if there is none.
std::string token_in(const Environment& environment);

/// Serves until the last trainer has finished. Throws if all were lost instead. With `stays`, only
/// a signal ends it.
///
/// On SIGTERM or a pre-emption signal it goes on while a trainer is connected, since that may want
/// to save. The wait can be interrupted.
void serve(const net::Endpoint& address, const std::string& token, const ServerOptions& options,
           bool stays = false);

}  // namespace convoy::ps
