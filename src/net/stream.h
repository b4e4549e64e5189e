#pragma once

// Large frames over a socket. A stream opens as any connection does (framing.h).
// From then on a frame is
//
//   8-byte little-endian length, payload, and with a token a 16-byte AES-256-GMAC
//
// under the direction's key, with the frame's number as the nonce. That is several times faster
// than HMAC, and the payload goes between its buffer and the kernel with no copy.

#include <array>
#include <cstdint>
#include <memory>

#include "net/framing.h"
#include "net/tcp.h"

namespace convoy::net {

/// Waking a thread takes longer than most frames take to come, so a reader polls for this long
/// before it sleeps.
inline constexpr Duration kEagerness = 500us;

/// A byte buffer that is aligned for any numeric type, and is not zeroed when it grows.
class Frame {
 public:
  [[nodiscard]] char* data() const { return bytes_.get() + offset_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::string_view view() const { return {data(), size_}; }
  /// Keeps the bytes that are there, though they may move.
  void resize(std::size_t size);

 private:
  std::unique_ptr<char[]> bytes_;
  std::size_t offset_ = 0;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

/// Its methods throw Broken, or a timeout error. After any exception it is of no more use. The
/// socket must outlive it.
class Stream {
 public:
  /// Returns once the stream is open. Also throws a mismatch error for another token or version.
  Stream(int socket, Framing::Side side, const std::string& token, TimePoint deadline);
  /// For an event loop, which calls `try_open` whenever the socket is readable.
  Stream(int socket, Framing::Side side, const std::string& token);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  void send(std::string_view payload, TimePoint deadline);
  /// Throws an invalid-argument error for a frame that is over `limit` or was changed on its way.
  void receive(Frame& frame, std::size_t limit, TimePoint deadline);

  // These do what they can without waiting, and return whether they are done. Until then, call them
  // again with the same arguments.
  bool try_open();
  bool try_receive(Frame& frame, std::size_t limit);
  /// `payload` must stay as it is until `try_send` has returned true.
  void begin_send(std::string_view payload);
  bool try_send();

 private:
  class Signer;
  using Tag = std::array<char, 16>;

  /// Reads on until `read_` is `size`, and then resets that count.
  bool try_read(char* into, std::size_t size);
  void send_handshake();

  int socket_;
  std::unique_ptr<Framing> handshake_;  ///< Null once the stream is open.
  std::unique_ptr<Signer> sent_;
  std::unique_ptr<Signer> received_;

  std::uint64_t length_in_ = 0;
  bool has_length_ = false;
  std::size_t read_ = 0;
  std::uint64_t length_out_ = 0;
  Tag tag_out_{};
  std::array<std::string_view, 3> unsent_;
};

}  // namespace convoy::net
