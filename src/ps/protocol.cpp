#include "ps/protocol.h"

#include "checkpoint/piece.h"

namespace convoy::ps {

void write_failure(net::Frame& reply, const std::exception& error) {
  constexpr std::size_t kMaxText = 4096;
  const auto* own = dynamic_cast<const Error*>(&error);
  const ErrorKind kind = own != nullptr ? own->kind() : ErrorKind::kSystem;
  const bool is_damage = dynamic_cast<const checkpoint::Damage*>(&error) != nullptr;
  reply.resize(0);
  Writer(reply)
      .integer(is_damage ? kDamaged : outcome_of(kind))
      .text(std::string_view(error.what()).substr(0, kMaxText));
}

Reader read_reply(const net::Frame& reply, const std::string& who) {
  Reader in(reply);
  const std::int64_t outcome = in.integer(kSucceeded, kDamaged);
  if (outcome == kSucceeded) return in;
  const std::string text = concat(who, ": ", in.text());
  if (outcome == kDamaged) throw checkpoint::Damage(text);
  const bool is_known = outcome <= outcome_of(ErrorKind::kExists);
  fail(is_known ? static_cast<ErrorKind>(outcome - 1) : ErrorKind::kSystem, text);
}

}  // namespace convoy::ps
