#include <cmath>

#include "base/json.h"
#include "base/text.h"
#include "report/formats.h"
#include "report/text.h"

namespace convoy::report {
namespace {

/// The job is process 0, and each host one after it. A lane is a thread.
class Trace {
 public:
  explicit Trace(const Summary& summary) : summary_(summary) {
    add({{"ph", "M"},
         {"name", "process_name"},
         {"pid", 0},
         {"args", {{"name", "job " + summary.job_id}}}});
    for (std::size_t lane = 0; lane < summary.lanes.size(); ++lane) add_lane(lane);
    for (const Incident& incident : summary.incidents) add_incident(incident);
    for (const telemetry::Values& values : summary.values) {
      for (const auto& [name, mean] : values.means) {
        if (!std::isfinite(mean.value)) continue;
        add({{"ph", "C"},
             {"name", name},
             {"pid", 0},
             {"ts", stamp(values.time)},
             {"args", {{"mean", mean.value}}}});
      }
    }
  }

  std::string text() && { return std::move(text_) + "\n]}\n"; }

 private:
  [[nodiscard]] std::int64_t stamp(double time) const {
    return std::llround(std::max(time - summary_.begin, 0.0) * 1e6);
  }

  void add_line(const std::string& line) {
    text_.append(std::exchange(separator_, ",\n")).append(line);
  }
  void add(const nlohmann::json& event) { add_line(json_text(event)); }

  /// A sample holds only sums, so its uses are drawn one after another, start-up and recovery
  /// first.
  void add_lane(std::size_t index) {
    static constexpr std::array kOrder{
        TimeUse::kStartUp,  TimeUse::kRecovery,      TimeUse::kRedone,     TimeUse::kData,
        TimeUse::kTraining, TimeUse::kCommunication, TimeUse::kCheckpoint, TimeUse::kShutDown};
    const Lane& lane = summary_.lanes[index];
    const auto [host, is_new] = processes_.try_emplace(lane.host, processes_.size() + 1);
    const std::size_t pid = host->second;
    if (is_new)
      add({{"ph", "M"}, {"name", "process_name"}, {"pid", pid}, {"args", {{"name", lane.host}}}});
    add({{"ph", "M"},
         {"name", "thread_name"},
         {"pid", pid},
         {"tid", thread_of(index)},
         {"args", {{"name", concat("rank ", lane.rank)}}}});
    std::int64_t reached = 0;  // Slices that overlap, if only by their rounding, would be dropped.
    for (const Slice& slice : lane.slices) {
      double time = slice.begin();
      for (const TimeUse use : kOrder) {
        const std::int64_t from = std::max(stamp(time), reached);
        time += slice.spent[use];
        if (stamp(time) <= from) continue;
        reached = stamp(time);
        add_line(concat(R"({"ph":"X","name":")", title_of(use), R"(","pid":)", pid, R"(,"tid":)",
                        thread_of(index), R"(,"ts":)", from, R"(,"dur":)", reached - from,
                        R"(,"args":{"step":)", slice.step, "}}"));
      }
    }
  }

  void add_incident(const Incident& incident) {
    add({{"ph", "i"},
         {"name", incident.kind_name()},
         {"s", incident.lane ? "t" : "p"},
         {"pid", incident.lane ? processes_.at(summary_.lanes[*incident.lane].host) : 0},
         {"tid", incident.lane ? thread_of(*incident.lane) : 0},
         {"ts", stamp(incident.time)},
         {"args", {{"text", incident.text}, {"log", incident.log}}}});
  }

  /// Thread ids must differ from process ids, which Perfetto treats as main threads.
  [[nodiscard]] std::size_t thread_of(std::size_t lane) const {
    return summary_.lanes.size() + 1 + lane;
  }

  const Summary& summary_;
  std::map<std::string, std::size_t> processes_;
  std::string text_ = R"({"displayTimeUnit":"ms","traceEvents":[)";
  const char* separator_ = "\n";
};

}  // namespace

std::string trace_of(const Summary& summary) { return Trace(summary).text(); }

}  // namespace convoy::report
