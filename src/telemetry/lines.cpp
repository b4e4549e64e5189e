#include "telemetry/lines.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/json.h"

namespace convoy::telemetry {
namespace {

using Json = nlohmann::json;

// Bounds that keep a damaged number from overflowing a sum.
constexpr double kLatestTime = 1e11;
constexpr double kMostSeconds = 1e9;
constexpr double kMostSteps = 1e15;
constexpr double kMostCount = 1e12;
constexpr double kHighestRank = 1 << 24;
constexpr std::size_t kLongestLine = std::size_t{1} << 20;

/// To the microsecond.
std::string decimal(double value) {
  std::array<char, 32> text{};
  const double rounded = std::round(value * 1e6) / 1e6;
  const auto format =
      std::abs(rounded) < 1e15 ? std::chars_format::fixed : std::chars_format::general;
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), rounded, format).ptr};
}

/// Returns the members for a mean, with all the digits that a gauge has. JSON has no number for
/// what is not finite, so such a mean is null, and an infinity's sign gets a member of its own.
std::string mean_members(double value) {
  const auto single = static_cast<float>(value);
  if (std::isnan(single)) return R"("mean":null)";
  if (std::isinf(single)) return concat(R"("mean":null,"infinite":)", single > 0 ? 1 : -1);
  std::array<char, 32> text{};
  std::to_chars(text.data(), text.data() + text.size() - 1, single);
  return concat(R"("mean":)", text.data());
}

std::string opening(const std::string& type, double time) {
  return concat(R"({"type":)", json_text(type), R"(,"time":)", decimal(time));
}

struct BadLine : std::runtime_error {
  using std::runtime_error::runtime_error;
};

double number_in(const Json& event, const char* name, double low, double high,
                 std::optional<double> fallback = std::nullopt) {
  const auto found = event.find(name);
  if (found == event.end() && fallback) return *fallback;
  if (found == event.end() || !found->is_number() || found->get<double>() < low ||
      found->get<double>() > high) {
    throw BadLine(concat("its '", name, "' is missing, or no fit number"));
  }
  return found->get<double>();
}

std::int64_t whole_in(const Json& event, const char* name, double low, double high,
                      std::optional<double> fallback = std::nullopt) {
  return static_cast<std::int64_t>(number_in(event, name, low, high, fallback));
}

std::string text_in(const Json& event, const char* name) {
  const auto found = event.find(name);
  if (found == event.end() || !found->is_string())
    throw BadLine(concat("its '", name, "' is missing, or no text"));
  return found->get<std::string>();
}

Launch launch_in(const Json& event, double time) {
  if (const std::int64_t version = whole_in(event, "version", 1, kMostCount);
      version > kFormatVersion) {
    fail_invalid("the events have version ", version, ", and this Convoy reads up to ",
                 kFormatVersion, ". Use the Convoy that wrote them");
  }
  return {time, text_in(event, "job_id"), text_in(event, "node"), text_in(event, "host"),
          text_in(event, "command")};
}

Sample sample_in(const Json& event, double time) {
  Sample sample{.time = time,
                .worker = static_cast<int>(whole_in(event, "worker", 0, kHighestRank)),
                .rank = static_cast<int>(whole_in(event, "rank", 0, kHighestRank)),
                .loop = whole_in(event, "loop", 0, kMostCount, -1),
                .step = whole_in(event, "step", 0, kMostSteps, 0),
                .steps = whole_in(event, "steps", 0, kMostCount, 0),
                .usual = number_in(event, "usual", 0, kMostSeconds, 0)};
  for (std::size_t use = 0; use < kUses; ++use)
    sample.spent.seconds[use] = number_in(event, kUseNames[use], 0, kMostSeconds, 0);
  return sample;
}

double mean_in(const Json& entry) {
  if (!entry.contains("mean") || !entry["mean"].is_null())
    return number_in(entry, "mean", -1e39, 1e39);
  const double sign = number_in(entry, "infinite", -1, 1, 0);
  return sign == 0 ? std::nan("") : sign * HUGE_VAL;
}

Values values_in(const Json& event, double time) {
  Values values{time, whole_in(event, "step", 0, kMostSteps, 0)};
  const auto all = event.find("values");
  if (all == event.end() || !all->is_object()) throw BadLine("its 'values' are missing");
  for (const auto& [name, entry] : all->items()) {
    values.means[name] = {mean_in(entry), number_in(entry, "count", 1, kMostSteps)};
  }
  return values;
}

Note note_in(const Json& event, const std::string& type, double time) {
  Note note{type, {}, time, whole_in(event, "count", 1, kMostCount, 1)};
  for (const auto& [name, value] : event.items()) {
    if (name == "type" || name == "time" || name == "count") continue;
    if (value.is_number()) note.fields[name] = value.get<double>();
    if (value.is_string()) note.fields[name] = value.get<std::string>();
  }
  return note;
}

void take_event(const Json& event, std::vector<History>& histories) {
  if (!event.is_object()) throw BadLine("it is no JSON object");
  const std::string type = text_in(event, "type");
  const double time = number_in(event, "time", 0, kLatestTime);
  if (type == "launch") return histories.push_back({launch_in(event, time)});
  if (histories.empty()) throw BadLine("no line of the type 'launch' comes before it");
  if (type == "sample") {
    histories.back().add(sample_in(event, time));
  } else if (type == "values") {
    histories.back().add(values_in(event, time));
  } else {
    histories.back().add(note_in(event, type, time));
  }
}

template <typename Entry>
void sort_by_time(std::vector<Entry>& series) {
  if (!std::ranges::is_sorted(series, {}, &Entry::time))
    std::ranges::stable_sort(series, {}, &Entry::time);
}

}  // namespace

std::string line_of(const Launch& launch) {
  return concat(opening("launch", launch.time), R"(,"version":)", kFormatVersion, R"(,"job_id":)",
                json_text(launch.job_id), R"(,"node":)", json_text(launch.node), R"(,"host":)",
                json_text(launch.host), R"(,"command":)", json_text(launch.command), "}\n");
}

std::string line_of(const Sample& sample) {
  std::string line = concat(opening("sample", sample.time), R"(,"worker":)", sample.worker,
                            R"(,"rank":)", sample.rank);
  if (sample.loop >= 0) line += concat(R"(,"loop":)", sample.loop);
  line += concat(R"(,"step":)", sample.step, R"(,"steps":)", sample.steps);
  const auto add = [&](const char* name, double seconds) {
    if (seconds >= 5e-7) line += concat(",\"", name, "\":", decimal(seconds));
  };
  for (std::size_t use = 0; use < kUses; ++use) add(kUseNames[use], sample.spent.seconds[use]);
  add("usual", sample.usual);
  return line + "}\n";
}

std::string line_of(const Values& values) {
  std::vector<std::string> entries;
  entries.reserve(values.means.size());
  for (const auto& [name, mean] : values.means) {
    entries.push_back(concat(json_text(name), ":{", mean_members(mean.value), R"(,"count":)",
                             decimal(mean.count), '}'));
  }
  return concat(opening("values", values.time), R"(,"step":)", values.step, R"(,"values":{)",
                join(entries, ","), "}}\n");
}

std::string line_of(const Note& note) {
  std::string line = opening(note.type, note.time);
  if (note.count > 1) line += concat(R"(,"count":)", note.count);
  for (const auto& [name, field] : note.fields) {
    const auto* text = std::get_if<std::string>(&field);
    line += concat(',', json_text(name), ':',
                   text != nullptr ? json_text(*text) : decimal(std::get<double>(field)));
  }
  return line + "}\n";
}

std::string lines_of(const History& history) {
  std::vector<std::pair<double, std::string>> lines;
  const auto add = [&](const auto& series) {
    std::ranges::transform(series, std::back_inserter(lines),
                           [](const auto& entry) { return std::pair(entry.time, line_of(entry)); });
  };
  for (const auto& [worker, series] : history.samples) add(series);
  add(history.values);
  for (const auto& [type, series] : history.notes) add(series);
  std::ranges::stable_sort(lines, {}, &std::pair<double, std::string>::first);
  std::string text = line_of(history.launch);
  for (const auto& [time, line] : lines) text += line;
  return text;
}

std::vector<History> read_lines(std::string_view text,
                                const std::function<void(const std::string&)>& warn) {
  std::vector<History> histories;
  std::string first_problem;
  std::int64_t problems = 0;
  for (std::int64_t number = 1; !text.empty(); ++number) {
    const std::size_t end = text.find('\n');
    const std::string_view line = trim(text.substr(0, end));
    text.remove_prefix(end == std::string_view::npos ? text.size() : end + 1);
    if (line.empty()) continue;
    try {
      if (line.size() > kLongestLine) throw BadLine("it is longer than 1 MiB");
      const Json event = Json::parse(line, nullptr, false);
      if (event.is_discarded() && end == std::string_view::npos && number > 1) break;
      take_event(event, histories);
    } catch (const BadLine& problem) {
      if (problems++ == 0) first_problem = concat("line ", number, ", since ", problem.what());
    }
  }
  if (problems > 0) {
    warn(concat("left out ", problems > 1 ? concat(problems, " lines, the first of them ") : "",
                first_problem));
  }
  for (History& history : histories) {
    for (auto& [worker, series] : history.samples) sort_by_time(series);
    for (auto& [type, series] : history.notes) sort_by_time(series);
    sort_by_time(history.values);
  }
  return histories;
}

}  // namespace convoy::telemetry
