#include "store/protocol.h"

#include "base/wire.h"

namespace convoy::store {
namespace {

template <typename Enum>
Enum read_enum(WireReader& reader, Enum last) {
  const std::int64_t value = reader.integer();
  if (value < 0 || value > static_cast<std::int64_t>(last))
    fail_invalid("a message of no known kind");
  return static_cast<Enum>(value);
}

}  // namespace

std::string encode(const Request& request) {
  WireWriter writer;
  writer.integer(static_cast<int>(request.kind)).integer(request.id).integer(request.value);
  writer.text(request.prefix);
  const Transaction& transaction = request.transaction;
  writer.count(transaction.guards.size());
  for (const auto& guard : transaction.guards) writer.text(guard.key).integer(guard.revision);
  writer.count(transaction.puts.size());
  for (const auto& put : transaction.puts) writer.text(put.key).text(put.value).integer(put.lease);
  writer.count(transaction.erases.size());
  for (const auto& erase : transaction.erases) writer.text(erase.key).flag(erase.as_prefix);
  return writer.bytes();
}

// Braces evaluate their items from left to right.

Request decode_request(std::string_view bytes) {
  WireReader reader(bytes);
  Request request{read_enum(reader, Request::Kind::kUnwatch), reader.integer(), reader.integer(),
                  reader.text()};
  Transaction& transaction = request.transaction;
  for (auto left = reader.count(); left > 0; --left) {
    transaction.guards.push_back({reader.text(), reader.integer()});
  }
  for (auto left = reader.count(); left > 0; --left) {
    transaction.puts.push_back({reader.text(), reader.text(), reader.integer()});
  }
  for (auto left = reader.count(); left > 0; --left) {
    transaction.erases.push_back({reader.text(), reader.flag()});
  }
  return request;
}

std::string encode(const Reply& reply) {
  WireWriter writer;
  writer.integer(reply.id)
      .integer(static_cast<int>(reply.outcome.kind))
      .integer(reply.outcome.value);
  writer.text(reply.refusal).flag(reply.update.is_snapshot).count(reply.update.changes.size());
  for (const auto& change : reply.update.changes) {
    writer.text(change.key).flag(change.value.has_value());
    if (change.value) writer.text(*change.value);
    writer.integer(change.revision);
  }
  return writer.bytes();
}

Reply decode_reply(std::string_view bytes) {
  WireReader reader(bytes);
  Reply reply{.id = reader.integer()};
  reply.outcome = {read_enum(reader, Outcome::Kind::kUnknown), reader.integer()};
  reply.refusal = reader.text();
  reply.update.is_snapshot = reader.flag();
  for (auto left = reader.count(); left > 0; --left) {
    Change change{.key = reader.text()};
    if (reader.flag()) change.value = reader.text();
    change.revision = reader.integer();
    reply.update.changes.push_back(std::move(change));
  }
  return reply;
}

}  // namespace convoy::store
