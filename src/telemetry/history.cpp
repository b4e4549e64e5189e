#include "telemetry/history.h"

#include <algorithm>
#include <cmath>

namespace convoy::telemetry {
namespace {

void absorb(Sample& earlier, Sample later) {
  const auto lacks_usual = [](const Sample& sample) {
    return sample.steps > 0 && sample.usual == 0;
  };
  later.usual = lacks_usual(earlier) || lacks_usual(later) ? 0 : later.usual + earlier.usual;
  later.steps += earlier.steps;
  later.spent.add(earlier.spent);
  earlier = later;
}

void absorb(Values& earlier, const Values& later) {
  earlier.time = later.time;
  earlier.step = later.step;
  for (const auto& [name, mean] : later.means) {
    // Workers that restart may bring new names without end.
    if (earlier.means.size() <= 2 * Gauges::kMostNames || earlier.means.contains(name))
      earlier.means[name].add(mean);
  }
}

/// Keeps the earlier note's fields, since the first note tells the cause of what followed.
void absorb(Note& earlier, const Note& later) { earlier.count += later.count; }

/// The spans are the same on all nodes, and each is the union of two of the thinning before.
template <typename Entry>
void thin_series(std::vector<Entry>& series, std::size_t limit) {
  if (series.size() <= limit / 2) return;
  const std::size_t old = series.size() - limit / 16;
  double span = 0.25;
  const auto opens_span = [&](std::size_t i) {
    return i == 0 || i >= old ||
           std::floor(series[i].time / span) != std::floor(series[i - 1].time / span);
  };
  const auto size_then = [&] {
    std::size_t size = 0;
    for (std::size_t i = 0; i < series.size(); ++i) size += opens_span(i) ? 1 : 0;
    return size;
  };
  while (size_then() > limit / 2) span *= 2;
  std::vector<Entry> thinned;
  for (std::size_t i = 0; i < series.size(); ++i) {
    opens_span(i) ? thinned.push_back(series[i]) : absorb(thinned.back(), series[i]);
  }
  series = std::move(thinned);
}

}  // namespace

std::string Note::text(const std::string& name) const {
  const auto found = fields.find(name);
  const auto* text = found == fields.end() ? nullptr : std::get_if<std::string>(&found->second);
  return text != nullptr ? *text : "";
}

std::optional<double> Note::number(const std::string& name) const {
  const auto found = fields.find(name);
  const auto* number = found == fields.end() ? nullptr : std::get_if<double>(&found->second);
  return number != nullptr ? std::optional(*number) : std::nullopt;
}

std::int64_t Note::integer(const std::string& name, std::int64_t fallback) const {
  const std::optional<double> value = number(name);
  return value && std::abs(*value) < 1e15 ? static_cast<std::int64_t>(*value) : fallback;
}

bool History::add(const Sample& sample) {
  std::vector<Sample>& series = samples[sample.worker];
  series.push_back(sample);
  return series.size() > kMostSamples;
}

bool History::add(Values entry) {
  values.push_back(std::move(entry));
  return values.size() > kMostValues;
}

bool History::add(Note entry) {
  std::vector<Note>& series = notes[entry.type];
  series.push_back(std::move(entry));
  return series.size() > kMostNotes;
}

void History::thin() {
  for (auto& [worker, series] : samples) thin_series(series, kMostSamples);
  thin_series(values, kMostValues);
  // Merging loses a note's text, so notes are thinned only when they exceed the limit.
  for (auto& [type, series] : notes) {
    if (series.size() > kMostNotes) thin_series(series, kMostNotes);
  }
}

void History::amend(int worker, double seconds, TimeUse use) {
  std::vector<Sample>& series = samples[worker];
  for (auto sample = series.rbegin(); sample != series.rend() && seconds > 0; ++sample) {
    const double part = std::min(seconds, sample->spent[TimeUse::kTraining]);
    sample->spent.move(TimeUse::kTraining, use, part);
    seconds -= part;
  }
}

const std::vector<Note>& History::notes_of(const std::string& type) const {
  static const std::vector<Note> kNone;
  const auto found = notes.find(type);
  return found == notes.end() ? kNone : found->second;
}

std::string History::run() const {
  const std::vector<Note>& generations = notes_of(note::kGeneration);
  return generations.empty() ? "" : generations.back().text("run");
}

double History::last_time() const {
  double last = launch.time;
  const auto look_at = [&](const auto& series) {
    if (!series.empty()) last = std::max(last, series.back().time);
  };
  for (const auto& [worker, series] : samples) look_at(series);
  for (const auto& [type, series] : notes) look_at(series);
  look_at(values);
  return last;
}

}  // namespace convoy::telemetry
