#pragma once

// Large frames between two threads that block. A stream opens as any connection does (framing.h).
// From then on a frame is
//
//   8-byte little-endian length, payload, and with a token a 16-byte AES-256-GMAC
//
// under the direction's key, with the frame's number as the nonce. That is several times faster
// than HMAC, and the payload goes between its buffer and the kernel with no copy.

#include <cstdint>
#include <memory>

#include "net/framing.h"
#include "net/tcp.h"

namespace convoy::net {

/// A byte buffer that is aligned for any numeric type, and is not zeroed when it grows.
class Frame {
 public:
  [[nodiscard]] char* data() const { return bytes_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::string_view view() const { return {data(), size_}; }
  /// Keeps the bytes that are there, though they may move.
  void resize(std::size_t size);

 private:
  std::unique_ptr<char[]> bytes_;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

/// Its methods throw Broken, or a timeout error. After any exception it is of no more use.
class Stream {
 public:
  /// Also throws a mismatch error for another token or version. The socket must outlive this.
  Stream(int socket, Framing::Side side, const std::string& token, TimePoint deadline);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  void send(std::string_view payload, TimePoint deadline);
  /// Throws an invalid-argument error for a frame that is over `limit` or was changed on its way.
  void receive(Frame& frame, std::size_t limit, TimePoint deadline);

 private:
  class Signer;

  std::size_t read_some(char* into, std::size_t size, TimePoint deadline) const;
  void read_exactly(char* into, std::size_t size, TimePoint deadline) const;
  void write(std::string_view head, std::string_view body, std::string_view tail,
             TimePoint deadline) const;

  int socket_;
  std::unique_ptr<Signer> sent_;
  std::unique_ptr<Signer> received_;
};

}  // namespace convoy::net
