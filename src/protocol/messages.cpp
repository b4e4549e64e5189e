#include "protocol/messages.h"

#include <array>
#include "base/json.h"

namespace convoy::protocol {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Joined, rank, world_size, device)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Failing, traceback)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SavePolicyChosen, directory, sets_interval)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WantSnapshots, wait_until_stored)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Restored, directory, checkpoint, steps, id, source, seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SnapshotWhole, directory)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SnapshotsLent, passed_over, host, port, token)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Stored, directory, checkpoint, steps, rank, seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TablesStored, checkpoint)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HandlesSignals, is_on)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Replaceable, is_on)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Stopping, signal, was_received_here)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TeamBroken, generation, cause)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Assignment, generation, rank, size, workers_by_node,
                                   has_lost_workers, has_absent_nodes, name, store_host, store_port,
                                   host, port, token)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(OtherVersion, version)

namespace {

using nlohmann::json;

/// In the order of Message's alternatives.
constexpr std::array kTypeNames{
    "joined",          "failing",        "progress_page",   "checkpointing", "save_policy_chosen",
    "snapshot",        "want_snapshots", "restored",        "stored",        "tables_stored",
    "handles_signals", "stopping",       "entered_steps",   "team_broken",   "mirror_snapshot",
    "snapshot_whole",  "updates",        "flight_recorder", "replaceable",   "assignment",
    "snapshots_lent",  "other_version"};
static_assert(kTypeNames.size() == std::variant_size_v<Message>);

template <std::size_t index = 0>
std::optional<Message> message_of(const json& type, const json& fields) {
  if constexpr (index == kTypeNames.size()) {
    return std::nullopt;
  } else {
    if (type != kTypeNames[index]) return message_of<index + 1>(type, fields);
    std::variant_alternative_t<index, Message> message;
    if constexpr (!std::is_empty_v<decltype(message)>) fields.get_to(message);
    return message;
  }
}

}  // namespace

std::string encode(const Message& message) {
  json fields = json::object();
  std::visit(
      [&]<typename Type>(const Type& typed) {
        if constexpr (!std::is_empty_v<Type>) fields = typed;
      },
      message);
  for (json& field : fields) {
    if (auto* text = field.get_ptr<std::string*>())
      text->erase(0, text->size() - std::min(text->size(), kMaxTextBytes));
  }
  const json all{
      {"version", kVersion}, {"type", kTypeNames.at(message.index())}, {"fields", fields}};
  return json_text(all);
}

std::optional<Message> decode(std::string_view bytes) {
  try {
    const json all = json::parse(bytes);
    if (const int version = all.at("version"); version != kVersion) return OtherVersion{version};
    return message_of(all.at("type"), all.at("fields"));
  } catch (const json::exception&) {
    return std::nullopt;
  }
}

}  // namespace convoy::protocol
