#include "checkpoint/origin.h"

#include "base/error.h"
#include "checkpoint/json.h"

namespace convoy::checkpoint {
namespace {

constexpr int kOriginVersion = 1;
constexpr std::size_t kMaxOriginBytes = std::size_t{64} << 10;

Json json_of(const Origin& origin) {
  return {{"version", kOriginVersion},
          {"directory", origin.directory},
          {"checkpoint", origin.id.name()},
          {"first_claim", origin.first_claim}};
}

Origin origin_in(const Json& json) {
  const std::optional<Id> id = Id::parse(json.at("checkpoint"));
  if (!id || json.at("version") != kOriginVersion)
    throw Damage(concat(kOriginName, " is damaged, or from a later version of Convoy"));
  return {json.at("directory"), *id, integer_of(json.at("first_claim"))};
}

Origin find_origin(const Directory& own, const std::string& wanted,
                   const Environment& environment) {
  const std::optional<std::int64_t> step = parse_integer(wanted);
  std::string url = step ? own.url() : wanted;
  while (url.size() > 1 && url.ends_with('/')) url.pop_back();
  const std::optional<Id> named = Id::parse(url.substr(url.rfind('/') + 1));
  if (named) url.resize(url.size() - named->name().size() - 1);
  const Directory directory(url, environment);
  std::vector<std::int64_t> steps;
  for (const Id& id : directory.list().committed()) {
    if (named.value_or(id) == id && step.value_or(id.step) == id.step) return {directory.url(), id};
    steps.push_back(id.step);
  }
  steps.resize(std::min<std::size_t>(steps.size(), 20));
  fail_invalid("--resume-from ", wanted, ": ", directory.url(), " has no ",
               steps.empty() ? "checkpoint" : "such checkpoint. Its newest are of the steps ",
               join(steps, ", "));
}

}  // namespace

std::string Origin::encode() const { return json_text(json_of(*this)); }

Origin Origin::decode(const std::string& text) { return read_json(text, kOriginName, origin_in); }

Origin establish_origin(const Directory& directory, const std::string& wanted,
                        const Environment& environment) {
  const std::string path = directory.path_of(kOriginName, "");
  if (const auto text = fs::read_whole(directory.storage(), path, kMaxOriginBytes)) {
    const auto wanted_in = [](const Json& json) { return json.at("wanted").get<std::string>(); };
    if (read_json(*text, kOriginName, wanted_in) == wanted) return Origin::decode(*text);
  }
  Origin origin = find_origin(directory, wanted, environment);
  const Listing listing = directory.list();
  if (!listing.folders.empty()) origin.first_claim = listing.folders.rbegin()->first.claim + 1;
  for (const Id& id : listing.committed()) directory.pin(id);
  Json record = json_of(origin);
  record["wanted"] = wanted;
  const std::string text = json_text(record);
  fs::MemorySource source(text);
  directory.storage().write(path, source);
  return origin;
}

}  // namespace convoy::checkpoint
