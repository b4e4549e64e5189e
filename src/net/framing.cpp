#include "net/framing.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include <utility>

#include "base/error.h"
#include "base/system.h"
#include "base/wire.h"

namespace convoy::net {
namespace {

constexpr std::string_view kMagic = "CONVOY";
constexpr char kVersion = 1;
constexpr std::size_t kNonceBytes = 32;
constexpr std::size_t kGreetingBytes = kMagic.size() + 2 + kNonceBytes;
constexpr std::size_t kLengthBytes = 4;
constexpr std::size_t kMacBytes = 32;

std::string hmac(std::string_view key, std::string_view message) {
  std::string mac(kMacBytes, '\0');
  if (::HMAC(::EVP_sha256(), key.data(), static_cast<int>(key.size()),
             reinterpret_cast<const unsigned char*>(message.data()), message.size(),
             reinterpret_cast<unsigned char*>(mac.data()), nullptr) == nullptr) {
    fail(ErrorKind::kSystem, "OpenSSL cannot compute HMAC-SHA256");
  }
  return mac;
}

std::string frame_mac(std::string_view key, std::int64_t number, std::string_view payload) {
  return key.empty() ? std::string()
                     : hmac(key, WireWriter().integer(number).text(payload).bytes());
}

}  // namespace

Framing::Framing(Side side, std::string token, std::size_t max_payload)
    : side_(side),
      token_(std::move(token)),
      max_payload_(max_payload),
      greeting_(concat(kMagic, kVersion, token_.empty() ? '\0' : '\1', random_hex(kNonceBytes))),
      output_(greeting_) {}

bool Framing::read_greeting(std::string_view& input) {
  if (!kMagic.starts_with(input.substr(0, kMagic.size()))) {
    fail_invalid("the peer does not speak Convoy's protocol");
  }
  if (input.size() < kGreetingBytes) return false;
  const std::string_view theirs = input.substr(0, kGreetingBytes);
  input.remove_prefix(kGreetingBytes);
  if (theirs[kMagic.size()] != kVersion) {
    fail(ErrorKind::kMismatch, "the peer speaks protocol version ", int{theirs[kMagic.size()]},
         ", and this build ", int{kVersion}, ". Install the same Convoy on all nodes");
  }
  if ((theirs[kMagic.size() + 1] != 0) == token_.empty()) {
    fail(ErrorKind::kMismatch,
         token_.empty() ? "the peer has a token and this side has none"
                        : "this side has a token and the peer has none",
         ". Give every node the same CONVOY_TOKEN or --token-file");
  }
  const bool client = side_ == Side::kClient;
  if (!token_.empty()) {
    const std::string both = client ? concat(greeting_, theirs) : concat(theirs, greeting_);
    send_key_ = hmac(token_, concat(client ? "client" : "server", both));
    receive_key_ = hmac(token_, concat(client ? "server" : "client", both));
  }
  greeted_ = true;
  if (client) send({});
  return true;
}

std::vector<std::string> Framing::receive(std::string_view bytes) {
  input_ += bytes;
  std::string_view input = input_;
  std::vector<std::string> payloads;
  if (!greeted_ && !read_greeting(input)) return payloads;

  const std::size_t mac_bytes = token_.empty() ? 0 : kMacBytes;
  while (input.size() >= kLengthBytes) {
    std::size_t length = 0;
    for (const char byte : input.substr(0, kLengthBytes)) {
      length = length << 8 | static_cast<unsigned char>(byte);
    }
    if (length > (open_ ? max_payload_ : 0)) {
      fail_invalid("a frame of ", length, " bytes is over the limit of ", open_ ? max_payload_ : 0);
    }
    if (input.size() < kLengthBytes + length + mac_bytes) break;
    const std::string_view payload = input.substr(kLengthBytes, length);
    const std::string expected = frame_mac(receive_key_, received_++, payload);
    if (::CRYPTO_memcmp(expected.data(), payload.end(), mac_bytes) != 0) reject_frame();
    input.remove_prefix(kLengthBytes + length + mac_bytes);
    if (open_) {
      payloads.emplace_back(payload);
    } else {
      accept_proof();
    }
  }
  input_.erase(0, input_.size() - input.size());
  return payloads;
}

void Framing::accept_proof() {
  open_ = true;
  if (side_ == Side::kServer) send({});
}

void Framing::reject_frame() {
  if (open_) fail_invalid("a frame was changed on its way");
  // A proof that must fail, so that an honest client can tell a wrong token from a lost server.
  if (side_ == Side::kServer) output_.append(kLengthBytes + kMacBytes, '\0');
  fail(ErrorKind::kMismatch,
       "the tokens differ. Give every node the same CONVOY_TOKEN or --token-file");
}

void Framing::send(std::string_view payload) {
  output_ += WireWriter().count(payload.size()).bytes().substr(8 - kLengthBytes);
  output_ += payload;
  output_ += frame_mac(send_key_, sent_++, payload);
}

std::string Framing::take_output() { return std::exchange(output_, {}); }

}  // namespace convoy::net
