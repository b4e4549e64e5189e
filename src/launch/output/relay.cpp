#include "launch/output/relay.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/system.h"
#include "base/text.h"
#include "telemetry/cause.h"

namespace convoy::launch {
namespace {

constexpr std::size_t kTailBytes = std::size_t{32} << 10;
// A process that prints this much after a traceback has handled that error.
constexpr std::size_t kOutputThatOutdates = 1024;
constexpr int kMostReadsToCatchUp = 32;  // A child of the process may write on for ever.

void keep_tail(std::string& tail, std::string_view bytes) {
  tail += bytes.substr(bytes.size() - std::min(bytes.size(), kTailBytes));
  if (tail.size() > 2 * kTailBytes) tail.erase(0, tail.size() - kTailBytes);
}

std::string tag_for(const LogSpec& spec, const WorkerPlan& plan, bool teed) {
  if (plan.role != Role::kWorker || (spec.prefix_template.empty() && !teed)) {
    return concat('[', plan.label, "] ");
  }
  std::string tag =
      spec.prefix_template.empty() ? "[${role_name}${local_rank}]:" : spec.prefix_template;
  const std::map<std::string, std::string> macros{{"role_name", plan.variables.at("ROLE_NAME")},
                                                  {"local_rank", concat(plan.local_index)},
                                                  {"rank", plan.variables.at("CONVOY_RANK")},
                                                  {"hostname", host_name()}};
  for (const auto& [name, value] : macros) {
    tag = replace_all(replace_all(tag, concat("${", name, '}'), value), '$' + name, value);
  }
  return tag;
}

}  // namespace

Relay::Relay(net::Loop& loop, Logs& logs, const WorkerPlan& plan)
    : logs_(logs), log_(logs.open(plan.log_name)) {
  set_up(loop, out_, plan);
  set_up(loop, err_, plan);
}

Relay::~Relay() {
  for (Side* side : {&out_, &err_}) {
    if (side->source) logs_.console().finish(*side->source, side->stream);
  }
}

void Relay::set_up(net::Loop& loop, Side& side, const WorkerPlan& plan) {
  side.pipe = make_pipe();
  set_nonblocking(side.pipe.read.get());
  side.watch.emplace(loop, side.pipe.read.get(), [this, &side] { read_once(side); });

  const LogSpec& spec = logs_.spec();
  const std::string name = side.stream == Stream::kOut ? "stdout.log" : "stderr.log";
  const bool is_worker = plan.role == Role::kWorker;
  const bool teed = is_worker && spec.tee.has(plan.local_index, side.stream);
  const bool redirected = is_worker && spec.redirects.has(plan.local_index, side.stream);
  if (teed || redirected)
    side.own_file = logs_.open(concat("convoy/", plan.local_index, '/', name));
  const bool filtered_out =
      is_worker && spec.console_ranks && !spec.console_ranks->contains(plan.local_index);
  if ((redirected && !teed) || filtered_out || plan.role == Role::kHealthCheck) return;

  side.source = OutputStream{.tag = tag_for(spec, plan, teed)};
  const std::vector<std::string>& words = spec.filters.at(side.stream);
  if (words.empty()) return;
  side.source->on_line = [this, &words, tag = side.source->tag,
                          file = logs_.open("convoy/filtered_" + name)](std::string_view line) {
    const auto in_line = [&](const auto& word) {
      return line.find(word) != std::string_view::npos;
    };
    if (std::ranges::any_of(words, in_line)) logs_.write(file, concat(tag, line, '\n'));
  };
}

bool Relay::read_once(Side& side) {
  std::array<char, std::size_t{64} << 10> block;
  const ssize_t got = TEMP_FAILURE_RETRY(::read(side.pipe.read.get(), block.data(), block.size()));
  if (got == 0) side.watch.reset();
  if (got <= 0) return false;
  const std::string_view bytes(block.data(), static_cast<std::size_t>(got));
  bytes_read_ += bytes.size();
  logs_.write(log_, bytes);
  logs_.write(side.own_file, bytes);
  if (side.source) logs_.console().write(*side.source, side.stream, bytes);
  keep_tail(tail_, bytes);
  if (side.stream == Stream::kErr) {
    keep_tail(error_tail_, bytes);
    output_since_error_ = 0;
  } else {
    output_since_error_ += bytes.size();
  }
  return true;
}

void Relay::catch_up() {
  for (Side* side : {&out_, &err_}) {
    int reads = 0;
    while (reads < kMostReadsToCatchUp && read_once(*side)) ++reads;
  }
}

std::string Relay::error_excerpt() const {
  // Before long lines are cut, which could leave the start of a secret.
  std::string errors = telemetry::error_excerpt(logs_.secrets().hide(error_tail_));
  return errors.find("Traceback") != std::string::npos && output_since_error_ < kOutputThatOutdates
             ? errors
             : telemetry::error_excerpt(logs_.secrets().hide(tail_));
}

}  // namespace convoy::launch
