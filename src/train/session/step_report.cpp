#include "train/session/step_report.h"

#include <algorithm>
#include <bit>

namespace convoy::train {
namespace {

void write_reals(WireWriter& out, const std::vector<double>& values) {
  out.count(values.size());
  for (const double value : values) out.integer(std::bit_cast<std::int64_t>(value));
}

std::vector<double> read_reals(WireReader& in) {
  std::vector<double> values(in.count());
  for (double& value : values) value = std::bit_cast<double>(in.integer());
  return values;
}

void write_changes(WireWriter& out, const BufferChanges& changes) {
  std::string bytes;
  for (const BufferChange change : changes) bytes += static_cast<char>(change);
  out.text(bytes);
}

BufferChanges read_changes(WireReader& in) {
  BufferChanges changes;
  for (const char byte : in.text()) changes.push_back(static_cast<BufferChange>(byte));
  return changes;
}

double lower_median(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

void StepReport::write(WireWriter& out) const {
  out.integer(vote.signal)
      .flag(vote.is_save_due)
      .flag(vote.is_compare_due)
      .flag(vote.has_new_assignment)
      .flag(vote.is_snapshot_due);
  out.count(summed_parameters).flag(is_flushed).text(used);
  write_changes(out, changed_buffers);
  write_reals(out, weights);
  out.count(records.size());
  for (const StreamRecord& record : records) record.write(out);
}

StepReport StepReport::read(WireReader& in) {
  StepReport report{
      {static_cast<int>(in.integer()), in.flag(), in.flag(), in.flag(), false, in.flag()},
      static_cast<std::uint64_t>(in.integer()),
      in.flag(),
      in.text(),
      read_changes(in),
      read_reals(in)};
  for (std::size_t left = in.count(); left > 0; --left)
    report.records.push_back(StreamRecord::read(in));
  return report;
}

void StepResult::write(WireWriter& out) const {
  write_reals(out, weighted_losses);
  out.integer(std::bit_cast<std::int64_t>(busy_seconds));
}

StepResult StepResult::read(WireReader& in) {
  return {read_reals(in), std::bit_cast<double>(in.integer())};
}

double usual_busy_seconds(const std::vector<StepResult>& results, std::size_t shards) {
  std::vector<double> busy;
  std::vector<double> busy_a_shard;
  for (const auto& [losses, seconds] : results) {
    if (losses.empty()) continue;
    busy.push_back(seconds);
    busy_a_shard.push_back(seconds / static_cast<double>(losses.size()));
  }
  return std::max(lower_median(busy), lower_median(busy_a_shard) * static_cast<double>(shards));
}

}  // namespace convoy::train
