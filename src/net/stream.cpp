#include "net/stream.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <thread>

#include "base/error.h"

namespace convoy::net {

static_assert(std::endian::native == std::endian::little);

void Frame::resize(std::size_t size) {
  if (size > capacity_) {
    const std::size_t capacity = size + size / 4;
    std::unique_ptr<char[]> larger(new char[capacity]);
    std::copy_n(bytes_.get(), size_, larger.get());
    bytes_ = std::move(larger);
    capacity_ = capacity;
  }
  size_ = size;
}

class Stream::Signer {
 public:
  using Tag = std::array<char, 16>;

  explicit Signer(const std::string& key) {
    check(::EVP_EncryptInit_ex(context_.get(), ::EVP_aes_256_gcm(), nullptr, bytes_of(key.data()),
                               nullptr));
  }

  Tag next(std::string_view payload) {
    const std::array<std::uint64_t, 2> nonce{count_++, 0};
    Tag tag{};
    int written = 0;
    check(::EVP_EncryptInit_ex(context_.get(), nullptr, nullptr, nullptr, bytes_of(nonce.data())));
    if (!payload.empty()) {
      check(::EVP_EncryptUpdate(context_.get(), nullptr, &written, bytes_of(payload.data()),
                                static_cast<int>(payload.size())));
    }
    check(::EVP_EncryptFinal_ex(context_.get(), reinterpret_cast<unsigned char*>(tag.data()),
                                &written));
    check(::EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_GCM_GET_TAG, tag.size(), tag.data()));
    return tag;
  }

 private:
  static const unsigned char* bytes_of(const void* data) {
    return static_cast<const unsigned char*>(data);
  }
  static void check(int result) {
    if (result != 1) fail(ErrorKind::kSystem, "OpenSSL cannot compute AES-256-GMAC");
  }

  std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> context_{::EVP_CIPHER_CTX_new(),
                                                                      ::EVP_CIPHER_CTX_free};
  std::uint64_t count_ = 0;
};

Stream::Stream(int socket, Framing::Side side, const std::string& token, TimePoint deadline)
    : socket_(socket) {
  Framing framing(side, token, 0);
  // Byte by byte, so that nothing of the first frame is taken.
  for (char byte = 0; write({}, framing.take_output(), {}, deadline), !framing.is_open();) {
    read_exactly(&byte, 1, deadline);
    try {
      framing.receive({&byte, 1});
    } catch (const Error&) {
      const std::string error_excerpt = framing.take_output();
      ::send(socket_, error_excerpt.data(), error_excerpt.size(), MSG_NOSIGNAL);
      // Closing a socket that holds unread bytes would reset it, and the peer might miss those.
      std::array<char, 256> unread{};
      ::recv(socket_, unread.data(), unread.size(), 0);
      throw;
    }
  }
  if (token.empty()) return;
  sent_ = std::make_unique<Signer>(framing.send_key());
  received_ = std::make_unique<Signer>(framing.receive_key());
}

Stream::~Stream() = default;

void Stream::send(std::string_view payload, TimePoint deadline) {
  const std::uint64_t length = payload.size();
  const Signer::Tag tag = sent_ ? sent_->next(payload) : Signer::Tag();
  write({reinterpret_cast<const char*>(&length), sizeof length}, payload,
        {tag.data(), sent_ ? tag.size() : 0}, deadline);
}

void Stream::receive(Frame& frame, std::size_t limit, TimePoint deadline) {
  std::uint64_t length = 0;
  read_exactly(reinterpret_cast<char*>(&length), sizeof length, deadline);
  if (length > limit) fail_invalid("a frame of ", length, " bytes is over the limit of ", limit);
  const std::size_t tag_bytes = received_ ? sizeof(Signer::Tag) : 0;
  frame.resize(0);
  frame.resize(length + tag_bytes);
  read_exactly(frame.data(), frame.size(), deadline);
  frame.resize(length);
  if (received_ &&
      ::CRYPTO_memcmp(received_->next(frame.view()).data(), frame.data() + length, tag_bytes) != 0)
    fail_invalid("a frame was changed on its way");
}

std::size_t Stream::read_some(char* into, std::size_t size, TimePoint deadline) const {
  // Waking a thread takes longer than most answers do, so poll briefly before sleeping.
  constexpr Duration kEagerness = 200us;
  ssize_t count = ::recv(socket_, into, size, 0);
  for (const TimePoint end = Clock::now() + kEagerness;
       count < 0 && errno == EAGAIN && Clock::now() < end;) {
    std::this_thread::yield();
    count = ::recv(socket_, into, size, 0);
  }
  if (count > 0) return count;
  if (count == 0) throw Broken("the connection was closed");
  if (errno != EAGAIN && errno != EINTR) throw Broken(errno_text(errno));
  if (!wait_for_socket(socket_, POLLIN, deadline)) fail(ErrorKind::kTimeout, "no answer in time");
  return 0;
}

void Stream::read_exactly(char* into, std::size_t size, TimePoint deadline) const {
  for (std::size_t done = 0; done < size;) done += read_some(into + done, size - done, deadline);
}

void Stream::write(std::string_view head, std::string_view body, std::string_view tail,
                   TimePoint deadline) const {
  std::array parts{head, body, tail};
  while (parts[0].size() + parts[1].size() + parts[2].size() > 0) {
    std::array<iovec, 3> vectors{};
    for (std::size_t i = 0; i < parts.size(); ++i)
      vectors.at(i) = {const_cast<char*>(parts.at(i).data()), parts.at(i).size()};
    const msghdr message{.msg_iov = vectors.data(), .msg_iovlen = vectors.size()};
    const ssize_t count = ::sendmsg(socket_, &message, MSG_NOSIGNAL);
    if (count < 0 && errno != EAGAIN && errno != EINTR) throw Broken(errno_text(errno));
    if (count < 0 && !wait_for_socket(socket_, POLLOUT, deadline))
      fail(ErrorKind::kTimeout, "the peer does not read what it is sent");
    std::size_t left = std::max<ssize_t>(count, 0);
    for (std::string_view& part : parts) {
      const std::size_t taken = std::min(left, part.size());
      part.remove_prefix(taken);
      left -= taken;
    }
  }
}

}  // namespace convoy::net
