#include "launch/inspect/diagnosis.h"

#include <algorithm>
#include <map>

#include "base/json.h"
#include "base/text.h"
#include "launch/inspect/stack_text.h"
#include "report/text.h"

namespace convoy::launch {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Diagnosis, finding, stacks, culprits, quiet)

namespace {

constexpr std::size_t kMostClauses = 3;

/// Ranks of which the same thing is said.
struct Clause {
  std::string predicate;
  std::vector<int> ranks;
  std::string host;  ///< Of the first rank.
};

std::string place_in(const Stack& stack) {
  if (stack.frames.empty()) return "an unknown place";
  const auto own =
      std::find_if(stack.frames.rbegin(), stack.frames.rend(), std::mem_fn(&Frame::is_users));
  return frame_text(own == stack.frames.rend() ? stack.frames.back() : *own);
}

bool passes_through(const Stack& stack, std::string_view file) {
  return std::ranges::any_of(stack.frames,
                             [file](const Frame& frame) { return frame.file.ends_with(file); });
}

/// Returns the function of torch.distributed in which the rank is blocked, or an empty text. That
/// shows what a flight recorder lacks, such as Gloo's `recv`.
std::string blocking_call(const RankState& rank) {
  if (rank.is_stopped() || rank.stacks.empty() || rank.stacks[0].frames.empty()) return "";
  const Frame& innermost = rank.stacks[0].frames.back();
  return innermost.file.ends_with("/torch/distributed/distributed_c10d.py") ? innermost.function
                                                                            : "";
}

std::string whereabouts(const RankState& rank) {
  if (rank.stacks.empty()) return concat('(', rank.condition, ')');
  std::string text = "at " + place_in(rank.stacks[0]);
  const auto loader = std::ranges::find_if(rank.stacks, [](const Stack& stack) {
    return passes_through(stack, "/torch/utils/data/_utils/worker.py");
  });
  if (loader != rank.stacks.end() &&
      passes_through(rank.stacks[0], "/torch/utils/data/dataloader.py"))
    text += concat(", waiting for its loader process ", loader->pid, " at ", place_in(*loader));
  return rank.condition.empty() ? text : concat(text, " (", rank.condition, ')');
}

/// Returns the collective in which the rank waits, or an empty text.
std::string awaited_by(const RankState& rank, std::int64_t fewest_collectives) {
  for (const GroupRecord& record : rank.groups) {
    if (record.pending.empty()) continue;
    return concat(record.pending, ", collective ", record.pending_number, " of ",
                  record.group == "0" ? "the default group" : "the group " + record.group);
  }
  if (std::string call = blocking_call(rank); !call.empty()) return call;
  return rank.collectives > fewest_collectives ? "a collective" : "";
}

/// Whether the rank has yet to enter a collective in which another rank waits.
bool is_awaited(const RankState& rank, const std::map<std::string, std::int64_t>& awaited) {
  return rank.groups.empty() || std::ranges::any_of(rank.groups, [&](const GroupRecord& record) {
           const auto number = awaited.find(record.group);
           return number != awaited.end() && record.entered < number->second;
         });
}

void add_to(std::vector<Clause>& clauses, const RankState& rank, const std::string& predicate) {
  auto clause = std::ranges::find(clauses, predicate, &Clause::predicate);
  if (clause == clauses.end()) clause = clauses.insert(clause, {predicate, {}, rank.host});
  clause->ranks.push_back(rank.rank);
}

/// The smallest come first. The verb is given for one rank and for several.
std::string sentence_of(std::vector<Clause>& clauses, const char* singular, const char* plural) {
  std::ranges::stable_sort(clauses, {}, [](const Clause& clause) { return clause.ranks.size(); });
  std::vector<std::string> parts;
  for (const Clause& clause : clauses) {
    if (parts.size() + 1 >= kMostClauses && &clause != &clauses.back()) continue;
    const bool is_one = clause.ranks.size() == 1;
    parts.push_back(concat(ranks_text(clause.ranks), is_one ? " on " + clause.host : "", ' ',
                           is_one ? singular : plural, ' ', clause.predicate));
  }
  if (clauses.size() > parts.size())
    parts.push_back(counted(std::ssize(clauses) - std::ssize(parts), "more place") + " left out");
  return join(parts, "; ");
}

}  // namespace

Diagnosis diagnose(const std::vector<RankState>& ranks,
                   const std::vector<std::string>& silent_nodes) {
  std::int64_t fewest = INT64_MAX;
  std::map<std::string, std::int64_t> awaited;  // The highest pending number of each group.
  for (const RankState& rank : ranks) {
    fewest = std::min(fewest, rank.collectives);
    for (const GroupRecord& record : rank.groups)
      awaited[record.group] = std::max(awaited[record.group], record.pending_number);
  }
  std::vector<Clause> waiting;
  std::vector<Clause> absent;
  std::vector<Clause> others;
  for (const RankState& rank : ranks) {
    if (const std::string collective = awaited_by(rank, fewest); !collective.empty())
      add_to(waiting, rank, concat(collective, ", ", whereabouts(rank)));
    else
      add_to(is_awaited(rank, awaited) ? absent : others, rank, whereabouts(rank));
  }
  // Sends and receives have no common numbers, so there any rank that does not wait is a suspect.
  if (absent.empty() || waiting.empty()) std::ranges::move(others, std::back_inserter(absent));

  Diagnosis diagnosis;
  std::vector<std::string> parts;
  if (!silent_nodes.empty()) parts.push_back("no answer came from " + join(silent_nodes, ", "));
  if (waiting.empty()) {
    parts.push_back(sentence_of(absent, "is", "are"));
  } else if (!absent.empty()) {
    parts = {sentence_of(absent, "never came, and is", "never came, and are"), join(parts, ""),
             sentence_of(waiting, "waits in", "wait in")};
    for (const Clause& clause : absent)
      std::ranges::copy(clause.ranks, std::back_inserter(diagnosis.culprits));
  } else {
    const std::string sentence = sentence_of(waiting, "waits in", "wait in");
    if (waiting.size() > 1) {
      parts.push_back("the ranks are in different collectives: " + sentence);
      // Ranks that send and receive are in different calls by design.
      const bool has_pairs = std::ranges::any_of(waiting, [](const Clause& clause) {
        return clause.predicate.starts_with("send") || clause.predicate.starts_with("recv");
      });
      if (!has_pairs && silent_nodes.empty() && waiting[0].ranks.size() < waiting[1].ranks.size())
        diagnosis.culprits = waiting[0].ranks;
    } else {
      parts.push_back(sentence);
      if (silent_nodes.empty()) parts.emplace_back("no rank is missing, so suspect the network");
    }
  }
  std::erase(parts, "");
  diagnosis.finding = report::printable(join(parts, "; "));
  diagnosis.stacks = stacks_text(ranks, false, diagnosis.culprits);
  return diagnosis;
}

std::string encode_diagnosis(const Diagnosis& diagnosis) { return json_text(diagnosis); }

Diagnosis decode_diagnosis(std::string_view text) {
  return parse_json<Diagnosis>(text).value_or(Diagnosis());
}

}  // namespace convoy::launch
