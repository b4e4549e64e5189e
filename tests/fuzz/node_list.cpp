#include "launch/options/node_list.h"

#include <cstdlib>

#include "base/error.h"
#include "net/address.h"

using namespace convoy;

namespace {

void check_node_list(std::string_view text) try {
  const auto nodes = launch::expand_node_list(text);
  if (nodes.empty() || nodes.size() > launch::kMaxListedNodes) std::abort();
  // What comes out is itself a list, of the same nodes.
  if (nodes.size() < 500 && launch::expand_node_list(join(nodes, ",")) != nodes) std::abort();
} catch (const Error& error) {
  if (error.kind() != ErrorKind::kInvalidArgument) std::abort();
}

void check_endpoint(std::string_view text) {
  net::Endpoint endpoint;
  try {
    endpoint = net::parse_endpoint(text, 1);
  } catch (const Error&) {
    return;
  }
  if (net::parse_endpoint(net::to_string(endpoint)) != endpoint) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  check_node_list(text);
  check_endpoint(text);
  return 0;
}
