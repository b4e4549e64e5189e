#pragma once

// The messages between the embedded store and its clients, one to a frame.

#include <string>
#include <string_view>

#include "store/store.h"

namespace convoy::store {

struct Request {
  enum class Kind : std::uint8_t { kPing, kCommit, kGrant, kRefresh, kRevoke, kWatch, kUnwatch };
  Kind kind = Kind::kPing;
  std::int64_t id = 0;     ///< Comes back in the replies.
  std::int64_t value = 0;  ///< A lease, or a grant's time in milliseconds.
  std::string prefix;
  Transaction transaction;
};

struct Reply {
  std::int64_t id = 0;
  Outcome outcome;
  std::string refusal;  ///< Why the request passed a limit, if it did.
  Update update;        ///< For a watch.
};

std::string encode(const Request& request);
std::string encode(const Reply& reply);

/// These throw on a malformed message.
Request decode_request(std::string_view bytes);
Reply decode_reply(std::string_view bytes);

}  // namespace convoy::store
