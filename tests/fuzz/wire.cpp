// Everything that a launcher reads from a socket: frames, the store's messages, and the records in
// them. The first byte chooses which.

#include <cstdlib>

#include "base/error.h"
#include "launch/cluster/codec.h"
#include "net/framing.h"
#include "protocol/channel.h"
#include "store/protocol.h"
#include "store/table.h"

using namespace convoy;

namespace {

constexpr std::size_t kLimit = 256;

void check_frames(std::string_view bytes, const std::string& token, int honest_rounds) {
  net::Framing server(net::Framing::Side::kServer, token, kLimit);
  net::Framing client(net::Framing::Side::kClient, token, kLimit);
  for (int round = 0; round < honest_rounds; ++round) {
    server.receive(client.take_output());
    client.receive(server.take_output());
  }
  const bool was_open = server.is_open();
  for (const auto piece : {bytes.substr(0, bytes.size() / 2), bytes.substr(bytes.size() / 2)}) {
    for (const auto& payload : server.receive(piece)) {
      if (payload.size() > kLimit || !token.empty()) std::abort();  // Nothing is forged.
    }
  }
  if (!token.empty() && server.is_open() != was_open) std::abort();
}

void check_request(std::string_view bytes) {
  const store::Request request = store::decode_request(bytes);
  if (encode(store::decode_request(encode(request))) != encode(request)) std::abort();
  store::Table table(0);
  const store::Outcome lease = table.grant(1s, {});
  table.commit(request.transaction);
  table.revoke(lease.value);
}

/// Valid JSON is too far from nothing, so the input overwrites a part of a valid record.
std::string spliced(std::string valid, std::string_view bytes) {
  if (bytes.empty()) return valid;
  const std::size_t at = static_cast<unsigned char>(bytes[0]) * valid.size() / 256;
  return valid.replace(at, bytes.size() / 2, bytes.substr(1));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  if (size == 0) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(data) + 1, size - 1);
  const int choice = data[0] % 11;
  if (choice < 6) check_frames(bytes, choice % 2 == 0 ? "" : "token", choice / 2);
  if (choice == 6) check_request(bytes);
  if (choice == 7) store::decode_reply(bytes);
  if (choice == 8)
    protocol::decode(
        spliced(protocol::encode(protocol::Assignment{.workers_by_node = {1}}), bytes));
  if (choice == 9) launch::decode_record(spliced(launch::encode(membership::NodeRecord()), bytes));
  if (choice == 10) {
    const membership::JobState state{.roster = {{.ports = {1, 2}}}};
    launch::decode_state(spliced(launch::encode(state), bytes));
  }
  return 0;
} catch (const Error&) {
  return 0;
}
