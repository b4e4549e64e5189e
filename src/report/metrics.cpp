#include <charconv>
#include <cmath>

#include "base/json.h"
#include "base/text.h"
#include "report/formats.h"

namespace convoy::report {
namespace {

std::string label(const char* name, const std::string& value) {
  // A scrape fails as a whole on bytes that are no UTF-8.
  const auto valid = nlohmann::json::parse(json_text(value));
  std::string text = replace_all(valid.get<std::string>(), "\\", "\\\\");
  return concat(name, "=\"", replace_all(replace_all(text, "\"", "\\\""), "\n", "\\n"), '"');
}

class Exposition {
 public:
  explicit Exposition(const std::string& job_id) : job_(label("job_id", job_id)) {}

  /// A name that ends in _total is a counter's.
  Exposition& family(const std::string& name, const char* help) {
    name_ = "convoy_" + name;
    text += concat("# HELP ", name_, ' ', help, "\n# TYPE ", name_,
                   name.ends_with("_total") ? " counter\n" : " gauge\n");
    return *this;
  }

  template <typename Number>
  void add(Number number, const std::string& labels = "") {
    const auto value = static_cast<double>(number);
    std::array<char, 32> digits{};
    std::to_chars(digits.data(), digits.data() + digits.size() - 1, value);
    const char* infinity = value > 0 ? "+Inf" : "-Inf";
    text += concat(name_, '{', job_, labels.empty() ? "" : ",", labels, "} ",
                   std::isnan(value)   ? "NaN"
                   : std::isinf(value) ? infinity
                                       : digits.data(),
                   '\n');
  }

  std::string text;

 private:
  std::string job_;
  std::string name_;
};

std::string labels_of(const Lane& lane) {
  return concat(label("rank", concat(lane.rank)), ',', label("worker", concat(lane.worker)));
}

}  // namespace

std::string metrics_of(const Summary& summary) {
  Exposition out(summary.job_id);
  out.family("start_time_seconds", "When this launcher started.").add(summary.begin);
  out.family("generation", "The number of the job's roster.").add(summary.generation);
  out.family("nodes", "The nodes in that roster.").add(summary.team_nodes);
  out.family("workers", "The workers in that roster.").add(summary.team_workers);
  if (summary.step) {
    out.family("step", "How many steps the running loop has done.").add(*summary.step);
    out.family("last_step_timestamp_seconds", "When the last step ended.")
        .add(summary.last_step_time);
    out.family("steps_per_second", "The recent speed.").add(summary.steps_per_second);
  }
  if (const std::optional<double> goodput = summary.goodput())
    out.family("goodput_ratio", "The share of this node's time that went to training.")
        .add(*goodput);
  out.family("spent_seconds", "A worker's time by use. A step that is lost moves to another use.");
  for (const Lane& lane : summary.lanes) {
    for (std::size_t use = 0; use < telemetry::kUses; ++use)
      out.add(lane.spent.seconds[use],
              concat(labels_of(lane), ',', label("use", telemetry::kUseNames[use])));
  }
  out.family("slow_rank_ratio", "A steadily slow worker's time for a step, over the usual.");
  for (const SlowRank& slow : summary.slow_ranks)
    out.add(slow.factor, labels_of(summary.lanes[slow.lane]));
  out.family("failures_total", "Failures of this node's processes.")
      .add(summary.count(Incident::Kind::kFailure));
  out.family("regroupings_total", "Changes of the roster that this node took part in.")
      .add(summary.regroupings);
  out.family("checkpoints_total", "Checkpoints that this node's workers reported as stored.")
      .add(summary.count(Incident::Kind::kSave));
  if (const Incident* save = summary.last(Incident::Kind::kSave)) {
    out.family("last_checkpoint_step", "The step of the last of those.")
        .add(save->step.value_or(0));
    out.family("last_checkpoint_timestamp_seconds", "When it was stored.").add(save->time);
  }
  out.family("logged", "The latest mean of a number from job.log.");
  for (const auto& [name, value] : summary.last_values()) out.add(value, label("name", name));
  return out.text;
}

}  // namespace convoy::report
