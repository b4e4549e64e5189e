#include "train/state/overlapped_copy.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <unistd.h>

#include <cstring>
#include <future>
#include <unordered_set>

#include "base/environment.h"
#include "base/memory.h"
#include "base/system.h"
#include "base/text.h"
#include "train/compat/operator_watch.h"
#include "train/compat/tensors.h"

namespace convoy::train {
namespace {

/// A smaller tensor is not worth guarding.
constexpr std::size_t kLeastGuardedBytes = std::size_t{64} << 10;
/// An accelerator clones its unguarded tensors, up to this much, so that the host need not wait.
constexpr std::int64_t kMostClonedBytes = std::int64_t{32} << 20;

struct CopyUnderWay {
  std::unordered_set<const void*> storages;
  std::shared_future<void> end;
};

struct OverlapState {
  std::mutex mutex;
  std::shared_ptr<const CopyUnderWay> under_way;
  std::atomic<pid_t> process = 0;  ///< A forked child has this state, but not the copying thread.
  std::atomic<bool> expects_announcements = false;
  std::atomic<bool> has_seen_update = false;
  std::atomic<bool> has_failed = false;
  std::atomic<Duration::rep> waited = 0;
};

OverlapState& overlap_state() {
  static auto* const state = new OverlapState();  // A copy may end after statics are gone.
  return *state;
}

std::shared_ptr<const CopyUnderWay> copy_under_way() {
  OverlapState& state = overlap_state();
  if (state.process == 0 || state.process != ::getpid()) return nullptr;
  const std::scoped_lock lock(state.mutex);
  return state.under_way;
}

/// It has no deadline, since the copy's waits for a device have their own.
void wait_for_copy(const CopyUnderWay& copy) {
  const TimePoint start = Clock::now();
  copy.end.wait();
  overlap_state().waited += (Clock::now() - start).count();
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  if (const auto copy = copy_under_way(); copy && may_write_to(call, copy->storages))
    wait_for_copy(*copy);
  return nullptr;
}

std::optional<bool> chosen_overlap() {
  static const auto kChosen = lookup_integer(current_environment(), "CONVOY_OVERLAP_SNAPSHOTS");
  return kChosen ? std::optional(*kChosen != 0) : std::nullopt;
}

/// Without a free core, a copy beside the step would only slow the step by as much.
bool has_a_free_core() {
  static const int kCores = usable_cpu_count();
  static const int kWorkers = lookup_integer(current_environment(), "LOCAL_WORLD_SIZE").value_or(1);
  return kCores > kWorkers * at::get_num_threads();
}

}  // namespace

class OverlappedCopy::Guard {
 public:
  explicit Guard(std::unordered_set<const void*> storages) {
    OverlapState& state = overlap_state();
    const std::scoped_lock lock(state.mutex);
    state.under_way =
        std::make_shared<CopyUnderWay>(CopyUnderWay{std::move(storages), end_.get_future()});
    state.process = ::getpid();
  }
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the promise is set only here.
  ~Guard() {
    overlap_state().process = 0;
    end_.set_value();
  }

 private:
  std::promise<void> end_;
  OperatorWatch watch_{before_operator};
};

OverlappedCopy::OverlappedCopy() {
  OverlapState& state = overlap_state();
  const bool is_announced = state.has_seen_update.exchange(false) || !state.expects_announcements;
  is_allowed_ = is_announced && !state.has_failed && !copy_under_way() && chosen_overlap() != false;
}

OverlappedCopy::~OverlappedCopy() = default;

bool OverlappedCopy::add(const std::string& name, const at::Tensor& tensor, bool is_buffer,
                         std::byte* out) {
  if (!is_allowed_) return false;
  // Memory that cannot be resized is shared with NumPy or with other code that torch does not see.
  const bool can_guard = !is_buffer && tensor.nbytes() >= kLeastGuardedBytes &&
                         tensor.storage().resizable() && !tensor.is_inference();
  if (tensor.is_cpu()) {
    const bool is_plain = tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
    if (!can_guard || !is_plain || !chosen_overlap().value_or(has_a_free_core())) return false;
    entries_.push_back({name, tensor.detach(), out, version_of(tensor),
                        sample_of(tensor.const_data_ptr(), tensor.nbytes())});
  } else if (can_guard) {
    entries_.push_back({name, tensor.detach(), out, version_of(tensor)});
  } else {
    if (tensor.is_inference() ||
        std::cmp_greater(cloned_bytes_ + tensor.nbytes(), kMostClonedBytes))
      return false;
    cloned_bytes_ += static_cast<std::int64_t>(tensor.nbytes());
    const at::Tensor clone = tensor.clone();
    entries_.push_back({name, clone, out, version_of(clone)});
  }
  return true;
}

void OverlappedCopy::guard() {
  std::unordered_set<const void*> storages;
  for (const Entry& entry : entries_) {
    storages.insert(storage_identity_of(entry.tensor));
    const c10::DeviceIndex device = entry.tensor.device().index();
    if (!entry.tensor.is_cpu() && !readers_.contains(device))
      readers_.try_emplace(device, at::accelerator::getCurrentStream(device));
  }
  guard_ = std::make_unique<Guard>(std::move(storages));
}

bool OverlappedCopy::run() {
  const std::unique_ptr<Guard> guard = std::move(guard_);
  for (const Entry& entry : entries_) {
    if (entry.tensor.is_cpu())
      copy_past_caches(entry.out, static_cast<const std::byte*>(entry.tensor.const_data_ptr()),
                       entry.tensor.nbytes());
    else
      readers_.at(entry.tensor.device().index()).read(entry.tensor, entry.out);
  }
  for (auto& [device, reader] : readers_) reader.finish();
  const auto changed = std::ranges::find_if(entries_, has_changed);
  if (changed == entries_.end()) return true;
  overlap_state().has_failed = true;
  notify(concat("'", changed->name,
                "' has changed outside torch's operators while it was being copied, so that "
                "snapshot is dropped. From now on the loop waits for each copy"));
  return false;
}

OverlappedCopy::Sample OverlappedCopy::sample_of(const void* data, std::size_t bytes) {
  Sample sample{};
  for (std::size_t index = 0; index < sample.size(); ++index) {
    const std::size_t offset = (bytes - sizeof sample[0]) * index / (sample.size() - 1);
    std::memcpy(&sample.at(index), static_cast<const char*>(data) + offset, sizeof sample[0]);
  }
  return sample;
}

bool OverlappedCopy::has_changed(const Entry& entry) {
  const at::Tensor& tensor = entry.tensor;
  if (version_of(tensor) != entry.version) return true;
  return tensor.is_cpu() && (sample_of(tensor.const_data_ptr(), tensor.nbytes()) != entry.sample ||
                             sample_of(entry.out, tensor.nbytes()) != entry.sample);
}

void OverlappedCopy::expect_announced_updates() { overlap_state().expects_announcements = true; }

void OverlappedCopy::before_update() {
  overlap_state().has_seen_update = true;
  if (const auto copy = copy_under_way()) wait_for_copy(*copy);
}

Duration OverlappedCopy::take_time_waited() { return Duration(overlap_state().waited.exchange(0)); }

}  // namespace convoy::train
