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
    // The kernel's buffers begin at a page. On AMD's processors its copies are several times slower
    // if the frame begins just after one, as a large allocation does. So it begins in mid-page.
    constexpr std::size_t kPage = 4096;
    const std::size_t slack = capacity >= 4 * kPage ? kPage : 0;
    std::unique_ptr<char[]> larger(new char[capacity + slack]);
    const std::size_t offset =
        slack > 0 ? (kPage / 2 - reinterpret_cast<std::uintptr_t>(larger.get())) % kPage : 0;
    std::copy_n(data(), size_, larger.get() + offset);
    bytes_ = std::move(larger);
    offset_ = offset;
    capacity_ = capacity;
  }
  size_ = size;
}

class Stream::Signer {
 public:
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

Stream::Stream(int socket, Framing::Side side, const std::string& token)
    : socket_(socket), handshake_(std::make_unique<Framing>(side, token, 0)) {}

Stream::Stream(int socket, Framing::Side side, const std::string& token, TimePoint deadline)
    : Stream(socket, side, token) {
  while (!try_open()) {
    if (!wait_for_socket(socket_, POLLIN, deadline)) fail(ErrorKind::kTimeout, "no answer in time");
  }
}

Stream::~Stream() = default;

/// A new socket always has room for these few bytes. A failure shows in the next read.
void Stream::send_handshake() {
  const std::string bytes = handshake_->take_output();
  if (!bytes.empty()) ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

bool Stream::try_open() {
  // Byte by byte, so that nothing of the first frame is taken.
  for (char byte = 0; send_handshake(), !handshake_->is_open();) {
    if (!try_read(&byte, 1)) return false;
    try {
      handshake_->receive({&byte, 1});
    } catch (const Error&) {
      send_handshake();
      // Closing a socket that holds unread bytes would reset it, and the peer might miss those.
      std::array<char, 256> unread{};
      ::recv(socket_, unread.data(), unread.size(), 0);
      throw;
    }
  }
  if (!handshake_->send_key().empty()) {
    sent_ = std::make_unique<Signer>(handshake_->send_key());
    received_ = std::make_unique<Signer>(handshake_->receive_key());
  }
  handshake_.reset();
  return true;
}

void Stream::send(std::string_view payload, TimePoint deadline) {
  for (begin_send(payload); !try_send();) {
    if (!wait_for_socket(socket_, POLLOUT, deadline))
      fail(ErrorKind::kTimeout, "the peer does not read what it is sent");
  }
}

void Stream::receive(Frame& frame, std::size_t limit, TimePoint deadline) {
  for (TimePoint sleep_at = Clock::now() + kEagerness; !try_receive(frame, limit);) {
    if (Clock::now() < sleep_at) {
      std::this_thread::yield();
      continue;
    }
    if (!wait_for_socket(socket_, POLLIN, deadline)) fail(ErrorKind::kTimeout, "no answer in time");
    sleep_at = Clock::now() + kEagerness;
  }
}

bool Stream::try_receive(Frame& frame, std::size_t limit) {
  if (!has_length_) {
    if (!try_read(reinterpret_cast<char*>(&length_in_), sizeof length_in_)) return false;
    if (length_in_ > limit)
      fail_invalid("a frame of ", length_in_, " bytes is over the limit of ", limit);
    has_length_ = true;
    frame.resize(0);
    frame.resize(length_in_ + (received_ ? sizeof(Tag) : 0));
  }
  if (!try_read(frame.data(), frame.size())) return false;
  has_length_ = false;
  frame.resize(length_in_);
  if (received_ && ::CRYPTO_memcmp(received_->next(frame.view()).data(), frame.data() + length_in_,
                                   sizeof(Tag)) != 0)
    fail_invalid("a frame was changed on its way");
  return true;
}

bool Stream::try_read(char* into, std::size_t size) {
  while (read_ < size) {
    const ssize_t count = ::recv(socket_, into + read_, size - read_, 0);
    if (count == 0) throw Broken("the connection was closed");
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (count < 0) throw Broken(errno_text(errno));
    read_ += count;
  }
  read_ = 0;
  return true;
}

void Stream::begin_send(std::string_view payload) {
  length_out_ = payload.size();
  if (sent_) tag_out_ = sent_->next(payload);
  unsent_ = {std::string_view(reinterpret_cast<const char*>(&length_out_), sizeof length_out_),
             payload, std::string_view(tag_out_.data(), sent_ ? tag_out_.size() : 0)};
}

bool Stream::try_send() {
  while (!std::ranges::all_of(unsent_, &std::string_view::empty)) {
    std::array<iovec, 3> vectors{};
    for (std::size_t i = 0; i < unsent_.size(); ++i)
      vectors.at(i) = {const_cast<char*>(unsent_.at(i).data()), unsent_.at(i).size()};
    const msghdr message{.msg_iov = vectors.data(), .msg_iovlen = vectors.size()};
    const ssize_t count = ::sendmsg(socket_, &message, MSG_NOSIGNAL);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (count < 0) throw Broken(errno_text(errno));
    std::size_t left = count;
    for (std::string_view& part : unsent_) {
      const std::size_t taken = std::min(left, part.size());
      part.remove_prefix(taken);
      left -= taken;
    }
  }
  return true;
}

}  // namespace convoy::net
