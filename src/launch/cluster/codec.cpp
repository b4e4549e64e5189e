#include "launch/cluster/codec.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "launch/plan/worker_plan.h"

template <>
struct nlohmann::adl_serializer<std::optional<convoy::membership::Failure>> {
  using Optional = std::optional<convoy::membership::Failure>;
  static void to_json(json& out, const Optional& value);
  static void from_json(const json& in, Optional& value);
};

namespace convoy::membership {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(NodeRange, min, max)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Terms, job_id, mode, nodes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Member, id, name, address, workers, servers, ports,
                                   snapshot_port)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Failure, summary, evidence, exit_code, time, bystander,
                                   resumable, stored_step, consequence, replacements)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LastRoster, run, generation, rank, roster_size, restarts, nodes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(NodeRecord, member, terms, wanted_rank, hosts_store, run,
                                   generation, activity, prepared_late, failure, health_problem,
                                   is_in_loop, leaving_with, last_roster, highest_generation)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Eviction, id, reason, exit_code)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(JobState, run, terms, nodes, max_restarts, is_live, is_ending,
                                   phase, generation, roster, completed, spares, restarts,
                                   stored_step, failures_without_progress, reason, failure,
                                   announcements, announcement, exit_code, waiting, evictions,
                                   has_lost_a_node)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Command, kind, run, nodes, node_id)

}  // namespace convoy::membership

void nlohmann::adl_serializer<std::optional<convoy::membership::Failure>>::to_json(
    json& out, const Optional& value) {
  if (value) out = *value;
}

void nlohmann::adl_serializer<std::optional<convoy::membership::Failure>>::from_json(
    const json& in, Optional& value) {
  if (!in.is_null()) value = in.get<convoy::membership::Failure>();
}

namespace convoy::launch {
namespace {

using membership::Member;

constexpr int kVersion = 1;
constexpr std::int64_t kMaxGeneration = std::int64_t{1} << 53;

/// The members that version 1 stores under another name.
constexpr std::array<std::pair<const char*, const char*>, 6> kStoredNames{
    {{"health_problem", "ailment"},
     {"last_roster", "seat"},
     {"failures_without_progress", "futile_failures"},
     {"announcement", "verdict"},
     {"announcements", "verdicts"},
     {"evictions", "dismissed"}}};

void rename_member(nlohmann::json& object, const char* from, const char* to) {
  if (!object.contains(from)) return;
  object[to] = object[from];
  object.erase(from);
}

/// Calls `action` with each member that a record of version 1 may lack, its owner and its default.
void for_optional_members(nlohmann::json& object, const auto& action) {
  if (object.contains("member")) action(object["member"], "snapshot_port", 0);
  if (object.contains("failure") && object["failure"].is_object())
    action(object["failure"], "replacements", 0);
  if (!object.contains("roster")) return;
  action(object, "has_lost_a_node", false);
  for (nlohmann::json& member : object["roster"]) action(member, "snapshot_port", 0);
}

std::string dump(nlohmann::json object) {
  for_optional_members(object, [](nlohmann::json& owner, const char* name, auto usual) {
    if (owner[name] == usual) owner.erase(name);
  });
  for (const auto& [name, stored] : kStoredNames) rename_member(object, name, stored);
  object["version"] = kVersion;
  return json_text(object);
}

template <typename Record>
Record parse(const std::string& text) {
  try {
    auto object = nlohmann::json::parse(text);
    if (const int version = object.at("version"); version != kVersion) {
      fail(ErrorKind::kMismatch, "a record has version ", version, ", and this Convoy reads ",
           kVersion);
    }
    for (const auto& [name, stored] : kStoredNames) rename_member(object, stored, name);
    for_optional_members(object, [](nlohmann::json& owner, const char* name, auto usual) {
      owner.emplace(name, usual);
    });
    return object.get<Record>();
  } catch (const nlohmann::json::exception& error) {
    fail_invalid("a record is malformed: ", error.what());
  }
}

void require(bool holds) {
  if (!holds) fail_invalid("a record has values outside their limits");
}

bool is_sound(membership::NodeRange range) {
  return range.min >= 1 && range.min <= range.max && range.max <= kMaxNodes;
}

bool is_sound(const Member& member, bool needs_ports) {
  return std::min(member.workers, member.servers) >= 0 &&
         std::max(member.workers, member.servers) <= kMaxProcessesPerNode &&
         (!needs_ports || member.ports.size() == ports_needed(member.workers, member.servers));
}

}  // namespace

/// Version 1 stores a request to regroup as a request for a relaunch that has no time.
std::string encode(const membership::NodeRecord& record) {
  nlohmann::json object = record;
  if (record.regroup_reason && !record.failure)
    object["failure"] = membership::Failure{*record.regroup_reason, "", membership::kRelaunchCode};
  return dump(std::move(object));
}
std::string encode(const membership::JobState& state) { return dump(state); }
std::string encode(const membership::Command& command) { return dump(command); }

membership::NodeRecord decode_record(const std::string& text) {
  auto record = parse<membership::NodeRecord>(text);
  require(is_sound(record.member, record.activity == membership::Activity::kReady) &&
          record.activity <= membership::Activity::kStopping &&
          record.highest_generation < kMaxGeneration && is_sound(record.last_roster.nodes));
  const std::optional<membership::Failure>& failure = record.failure;
  if (failure && failure->exit_code == membership::kRelaunchCode && failure->time == 0)
    record.regroup_reason = std::exchange(record.failure, std::nullopt)->summary;
  return record;
}

membership::JobState decode_state(const std::string& text) {
  auto state = parse<membership::JobState>(text);
  require(is_sound(state.nodes) && state.phase <= membership::Phase::kFinished &&
          state.generation < kMaxGeneration &&
          std::ranges::all_of(
              state.roster, [](const Member& member) { return is_sound(member, true); }));
  return state;
}

membership::Command decode_command(const std::string& text) {
  auto command = parse<membership::Command>(text);
  require(is_sound(command.nodes) && command.kind <= membership::Command::Kind::kStop);
  return command;
}

}  // namespace convoy::launch
