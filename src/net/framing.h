#pragma once

// The wire format of a connection, as pure code: bytes go in, frames come out.
//
//   greeting   "CONVOY", version (1), has-token (0 or 1), 32 random hex digits; both sides at once
//   frame      4-byte big-endian length, payload, and with a token a 32-byte HMAC-SHA256
//
// Each direction has its own key, an HMAC of both greetings under the token, and a frame's HMAC
// covers its number. So the token never travels, and frames cannot be replayed or reflected.
// The first frame each way is empty and serves as the proof. The client proves itself first: a
// stranger gets nothing from a server against which to guess tokens.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace convoy::net {

class Framing {
 public:
  enum class Side : std::uint8_t { kClient, kServer };

  /// An empty token means none.
  Framing(Side side, std::string token, std::size_t max_payload);

  /// Takes bytes from the peer, and returns the payloads that they complete. Throws on garbage, an
  /// oversized frame or a failed proof; what `take_output` then gives is still worth sending.
  std::vector<std::string> receive(std::string_view bytes);

  /// Whether both sides have proved themselves. Nothing may be sent before.
  [[nodiscard]] bool is_open() const { return open_; }
  void send(std::string_view payload);

  /// The bytes to write to the peer.
  std::string take_output();

  /// Of an open connection, for a Stream to carry on with. Empty without a token.
  [[nodiscard]] const std::string& send_key() const { return send_key_; }
  [[nodiscard]] const std::string& receive_key() const { return receive_key_; }

 private:
  bool read_greeting(std::string_view& input);
  void accept_proof();
  [[noreturn]] void reject_frame();

  Side side_;
  std::string token_;
  std::size_t max_payload_;
  std::string greeting_;
  std::string send_key_;
  std::string receive_key_;
  std::int64_t sent_ = 0;
  std::int64_t received_ = 0;
  bool greeted_ = false;
  bool open_ = false;
  std::string input_;
  std::string output_;
};

}  // namespace convoy::net
