#include "telemetry/gauges.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>

#include "base/error.h"

namespace convoy::telemetry {
namespace {

/// A Mean in one word, which both processes can change without a lock.
struct Tally {
  float mean;
  std::uint32_t count;
};

}  // namespace

std::string_view Gauges::Gauge::label() const {
  return {name.data(), ::strnlen(name.data(), kLongestName)};
}

Gauges::Gauge* Gauges::find(std::string_view name) {
  const std::size_t size = size_.load(std::memory_order_acquire);
  for (std::size_t i = 0; i < size; ++i) {
    if (gauges_[i].label() == name) return &gauges_[i];
  }
  return nullptr;
}

Gauges::Gauge& Gauges::add(std::string_view name) {
  if (name.empty() || name.size() > kLongestName ||
      std::ranges::any_of(name, [](unsigned char c) { return c < ' '; })) {
    fail_invalid("job.log: a name must be one line of 1 to ", kLongestName, " bytes");
  }
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (Gauge* gauge = find(name)) return *gauge;
  const std::size_t size = size_;
  if (name != kStepLoss && size >= kMostNames + (find(kStepLoss) != nullptr ? 1 : 0)) {
    fail_invalid("job.log takes up to ", kMostNames, " names, and '", name,
                 "' is one more. Keep numbers, such as the epoch's, out of the names");
  }
  std::ranges::copy(name, gauges_.at(size).name.begin());
  size_ = size + 1;
  return gauges_[size];
}

void Gauges::log(std::string_view name, double value) {
  Gauge* known = find(name);
  std::atomic<std::uint64_t>& word = (known != nullptr ? *known : add(name)).tally;
  std::uint64_t before = word.load(std::memory_order_relaxed);
  Tally tally{};
  do {
    tally = std::bit_cast<Tally>(before);
    Mean mean{tally.mean, static_cast<double>(tally.count)};
    mean.add({value, 1});
    tally = {static_cast<float>(mean.value), tally.count + 1};
  } while (!word.compare_exchange_weak(before, std::bit_cast<std::uint64_t>(tally),
                                       std::memory_order_relaxed));
}

void Gauges::take(Means& means) {
  const std::size_t size = std::min(size_.load(std::memory_order_acquire), gauges_.size());
  for (std::size_t i = 0; i < size; ++i) {
    const auto tally = std::bit_cast<Tally>(gauges_[i].tally.exchange(0));
    if (tally.count > 0)
      means[std::string(gauges_[i].label())].add({tally.mean, static_cast<double>(tally.count)});
  }
}

}  // namespace convoy::telemetry
