#include "launch/cluster/status.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "report/text.h"

namespace convoy::launch {
namespace {

using membership::Activity;
using membership::Member;
using membership::Phase;

struct Row {
  int rank;
  Member member;
  std::string status;
  std::string detail;
};

std::string phase_of(const JobView& view) {
  constexpr std::array kNames{"forming", "running", "stopping", "finished"};
  return view.nodes.empty() ? "abandoned" : kNames.at(static_cast<std::size_t>(view.state.phase));
}

Row row_of(const JobView& view, const Member& member, int rank) {
  constexpr std::array kNames{"preparing", "ready", "unhealthy", "running", "done", "stopping"};
  const auto found = view.nodes.find(member.id);
  Row row{rank, member, "lost"};
  if (found != view.nodes.end()) {
    const membership::NodeRecord& node = found->second;
    row.status = kNames.at(static_cast<std::size_t>(node.activity));
    row.detail = node.health_problem;
    if (node.activity == Activity::kReady && rank < 0 && view.state.phase == Phase::kRunning)
      row.status = "spare";
    if (node.leaving_with >= 0) row.status = "leaving";
  }
  if (std::ranges::count(view.state.completed, member.id) != 0) row.status = "done";
  const auto& evictions = view.state.evictions;
  const auto eviction = std::ranges::find(evictions, member.id, &membership::Eviction::id);
  if (eviction != evictions.end()) row.status = eviction->exit_code == 0 ? "drained" : "refused";
  return row;
}

/// The roster by rank, then the other nodes.
std::vector<Row> rows_of(const JobView& view) {
  std::vector<Row> rows;
  rows.reserve(view.nodes.size());
  for (const Member& member : view.state.roster)
    rows.push_back(row_of(view, member, static_cast<int>(rows.size())));
  for (const auto& [id, node] : view.nodes) {
    if (membership::rank_in(view.state.roster, id) < 0)
      rows.push_back(row_of(view, node.member, -1));
  }
  return rows;
}

std::string as_table(const std::vector<std::vector<std::string>>& lines) {
  std::vector<std::size_t> widths(lines[0].size());
  for (const auto& line : lines) {
    for (std::size_t i = 0; i < line.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  std::string text;
  for (const auto& line : lines) {
    std::string padded;
    for (std::size_t i = 0; i < line.size(); ++i)
      padded += line[i] + std::string(widths[i] - line[i].size() + 2, ' ');
    text += concat(trim(padded), '\n');
  }
  return text;
}

}  // namespace

std::string status_text(const JobView& view) {
  const membership::JobState& state = view.state;
  std::string text =
      concat("job ", state.terms.job_id, ": ", phase_of(view), ", generation ", state.generation,
             ", nodes ", to_string(state.nodes), ", restarts ", state.restarts,
             state.max_restarts > 0 ? concat(" of ", state.max_restarts) : "",
             "\nlast change: ", state.reason, '\n');
  if (!state.waiting.empty()) text += state.waiting + '\n';
  std::vector<std::vector<std::string>> lines{
      {"RANK", "NODE", "HOST", "ADDRESS", "WORKERS", "STATUS"}};
  for (const auto& [rank, member, status, detail] : rows_of(view)) {
    lines.push_back({rank < 0 ? "-" : concat(rank), member.id, member.name, member.address,
                     concat(member.workers),
                     concat(status, member.id == view.leader ? ", leader" : "",
                            detail.empty() ? "" : ": ", detail)});
  }
  text += '\n' + as_table(lines);
  return report::printable(text);
}

std::string status_json(const JobView& view) {
  using Json = nlohmann::ordered_json;
  const membership::JobState& state = view.state;
  Json nodes = Json::array();
  for (const auto& [rank, member, status, detail] : rows_of(view)) {
    nodes.push_back({{"id", member.id},
                     {"rank", rank < 0 ? Json() : Json(rank)},
                     {"host", member.name},
                     {"address", member.address},
                     {"workers", member.workers},
                     {"servers", member.servers},
                     {"status", status},
                     {"detail", detail},
                     {"leader", member.id == view.leader}});
  }
  const Json status{{"version", 1},
                    {"job_id", state.terms.job_id},
                    {"phase", phase_of(view)},
                    {"generation", state.generation},
                    {"reason", state.reason},
                    {"waiting", state.waiting},
                    {"min_nodes", state.nodes.min},
                    {"max_nodes", state.nodes.max},
                    {"restarts", state.restarts},
                    {"max_restarts", state.max_restarts},
                    {"nodes", nodes}};
  return status.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace convoy::launch
