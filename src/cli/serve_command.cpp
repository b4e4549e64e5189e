#include "cli/serve_command.h"

#include <cmath>

#include "base/error.h"
#include "base/text_file.h"
#include "cli/arguments.h"
#include "ps/role.h"

namespace convoy {
namespace {

constexpr std::string_view kServeHelp = R"(Usage: convoy serve [FLAGS]

A parameter server, with no Python and no torch in it. Its clients tell it the tables, the mode and
its place among the servers. It ends when the last trainer has finished, or on SIGTERM once no
trainer is connected.

  --listen HOST:PORT     by default POD_IP and PADDLE_PORT, as `convoy run` sets them
  --memory-limit SIZE    for the tables, as in 48G; in any case they stop short of the machine's
  --token-file FILE      authenticate the clients; or set CONVOY_TOKEN
  --stay                 outlive the trainers, for their restart or for other clients
)";

std::uint64_t bytes_in(const std::string& text) {
  constexpr std::string_view kUnits = "KMGT";
  std::string number = upper_case(trim(text));
  if (number.ends_with("IB")) number.resize(number.size() - 2);
  if (number.ends_with('B')) number.pop_back();
  const std::size_t unit = number.empty() ? std::string::npos : kUnits.find(number.back());
  if (unit != std::string::npos) number.pop_back();
  const double bytes = std::ldexp(parse_real(number).value_or(0), 10 * static_cast<int>(unit + 1));
  const bool is_in_range = bytes >= 1 && bytes < 0x1p62;
  if (!is_in_range)
    fail_invalid("--memory-limit must be a size like 512M or 48G, not '", text, '\'');
  return static_cast<std::uint64_t>(bytes);
}

}  // namespace

int run_serve_command(std::span<const std::string> words) {
  const Arguments arguments("serve", words, {"listen=", "memory-limit=", "token-file=", "stay"});
  if (arguments.has("help")) return print(kServeHelp);
  if (!arguments.positional.empty())
    fail_invalid("convoy serve takes only flags, not '", arguments.positional[0], '\'');
  const Environment environment = current_environment();
  ps::ServerOptions options;
  if (const auto limit = arguments.text("memory-limit")) options.memory_limit = bytes_in(*limit);
  const auto address = arguments.text("listen");
  const auto file = arguments.text("token-file");
  ps::serve(address ? net::parse_endpoint(*address) : ps::own_endpoint(environment),
            file ? read_secret_file(*file, "token file") : ps::token_in(environment), options,
            arguments.has("stay"));
  return 0;
}

}  // namespace convoy
