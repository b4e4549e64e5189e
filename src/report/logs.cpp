#include "report/logs.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <future>
#include <set>

#include "base/error.h"
#include "base/system.h"
#include "base/text_file.h"
#include "telemetry/lines.h"

namespace convoy::report {
namespace {

using telemetry::History;

constexpr int kMaxEventsFileMib = 1024;
constexpr int kMostReaders = 16;

struct FileContent {
  std::vector<History> nodes;
  std::vector<std::string> warnings;
};

FileContent read_event_file(const std::string& path) {
  const std::string text = read_limited_file(path, "events file", kMaxEventsFileMib);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    fail_invalid(path, " has been saved as UTF-16. Events are UTF-8");
  FileContent content;
  try {
    content.nodes = telemetry::read_lines(text, [&](const std::string& warning) {
      content.warnings.push_back(concat(path, ": ", warning));
    });
  } catch (const Error& error) {
    fail(error.kind(), path, ": ", error.what());
  }
  return content;
}

constexpr double kNever = 1e300;

struct Run {
  std::string id;
  double begin = kNever;
  double end = 0;
  double first_restore = kNever;
  double first_progress = kNever;
  std::set<std::string> directories;  ///< Of its checkpoints.

  void take_in(const History& node) {
    begin = std::min(begin, node.launch.time);
    end = std::max(end, node.last_time());
    const auto& restores = node.notes_of(telemetry::note::kRestore);
    if (!restores.empty()) first_restore = std::min(first_restore, restores[0].time);
    const auto& saves = node.notes_of(telemetry::note::kSave);
    if (!saves.empty()) first_progress = std::min(first_progress, saves[0].time);
    for (const auto* notes : {&restores, &saves}) {
      for (const telemetry::Note& note : *notes) directories.insert(note.text("directory"));
    }
    for (const auto& [worker, samples] : node.samples) {
      const auto first = std::ranges::find_if(samples, [](const auto& s) { return s.steps > 0; });
      if (first != samples.end()) first_progress = std::min(first_progress, first->time);
    }
  }
  [[nodiscard]] bool has_resumed() const { return first_restore < first_progress; }
};

/// A launcher that was never in a roster counts as its own run, unless it was a spare during
/// another run.
std::string run_of(const History& node, const std::vector<History>& all) {
  if (!node.run().empty()) return node.run();
  const auto is_beside = [&](const History& other) {
    return other.launch.job_id == node.launch.job_id && !other.run().empty() &&
           other.launch.time <= node.last_time() && node.launch.time <= other.last_time();
  };
  const auto other = std::ranges::find_if(all, is_beside);
  return other != all.end() ? other->run() : node.launch.node;
}

}  // namespace

std::vector<std::string> event_files_in(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  if (fs::is_regular_file(path, ignored)) return {path};
  std::vector<std::string> files;
  for (const fs::path& folder : {fs::path(path), fs::path(path) / "convoy"}) {
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
      const std::string name = entry.path().filename();
      if (name.starts_with("events.") && name.ends_with(".jsonl") && entry.is_regular_file(ignored))
        files.push_back(entry.path());
    }
  }
  std::ranges::sort(files);
  return files;
}

std::vector<History> read_files(const std::vector<std::string>& files, const Warn& warn) {
  std::vector<FileContent> contents(files.size());
  std::atomic<std::size_t> next = 0;
  std::vector<std::future<void>> readers(
      std::min<std::size_t>(files.size(), std::min(usable_cpu_count(), kMostReaders)));
  for (auto& reader : readers) {
    reader = std::async(std::launch::async, [&] {
      for (std::size_t i = next++; i < files.size(); i = next++)
        contents[i] = read_event_file(files[i]);
    });
  }
  for (auto& reader : readers) reader.get();

  // Of two copies of a node's file, the later counts.
  std::map<std::pair<double, std::string>, History> distinct;
  for (FileContent& content : contents) {
    for (const std::string& warning : content.warnings) warn(warning);
    for (History& node : content.nodes) {
      History& kept = distinct[{node.launch.time, node.launch.node}];
      if (node.last_time() >= kept.last_time()) kept = std::move(node);
    }
  }
  std::vector<History> nodes;
  nodes.reserve(distinct.size());
  for (auto& [key, node] : distinct) nodes.push_back(std::move(node));
  return nodes;
}

std::vector<History> read_logs(const std::vector<std::string>& paths, const Warn& warn) {
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    const std::vector<std::string> found = event_files_in(path);
    if (found.empty() && ::access(path.c_str(), R_OK) != 0)
      fail_invalid("cannot read ", path, ": ", errno_text(errno));
    if (found.empty())
      fail_invalid(path, " has no convoy/events.*.jsonl. Name the --log-dir of a `convoy run`");
    files.insert(files.end(), found.begin(), found.end());
  }
  std::vector<History> nodes = read_files(files, warn);
  if (nodes.empty()) fail_invalid("there are no events of Convoy's in ", join(paths, ", "));
  return nodes;
}

std::vector<std::string> keep_one_job(std::vector<History>& nodes, const std::string& run) {
  std::map<std::string, Run> by_id;
  std::map<std::string, std::string> run_by_node;
  for (const History& node : nodes) {
    const std::string& id = run_by_node[node.launch.node] = run_of(node, nodes);
    by_id.try_emplace(id, Run{id}).first->second.take_in(node);
  }
  std::vector<Run> runs;  // The last first.
  std::ranges::transform(by_id, std::back_inserter(runs),
                         [](const auto& entry) { return entry.second; });
  std::ranges::sort(runs, std::greater(), &Run::begin);

  auto at = run.empty() ? std::ranges::max_element(runs, {}, &Run::end)
                        : std::ranges::find(runs, run, &Run::id);
  if (at == runs.end()) fail_invalid("these logs have no run '", run, "'");
  std::set<std::string> kept{at->id};
  for (auto earlier = at + 1; earlier != runs.end() && at->has_resumed(); ++earlier) {
    if (std::ranges::find_first_of(earlier->directories, at->directories) ==
        earlier->directories.end())
      continue;
    kept.insert(earlier->id);
    at = earlier;
  }
  std::erase_if(nodes,
                [&](const History& node) { return !kept.contains(run_by_node[node.launch.node]); });
  std::vector<std::string> others;
  for (const Run& other : runs) {
    if (!kept.contains(other.id)) others.push_back(other.id);
  }
  return others;
}

}  // namespace convoy::report
