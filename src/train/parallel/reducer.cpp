#include "train/parallel/reducer.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "events/ledger.h"

namespace convoy::train {
namespace {

constexpr std::int32_t kSparse = 1;
constexpr std::int32_t kDense = 2;

std::atomic<bool> retired = false;

struct HookedParameters {
  std::mutex mutex;
  std::multimap<const void*, Reducer*> owners;  ///< By the parameters under their hooks.
  std::set<Reducer*> all;
};

HookedParameters& hooked() {
  static auto* const instance = new HookedParameters();  // Reducers may outlive static objects.
  return *instance;
}

at::Device checked_device(const Replica& replica, const DataParallelOptions& options) {
  if (!(options.comm_buffer_size > 0) || !(options.last_comm_buffer_size > 0)) {
    fail_invalid("comm_buffer_size and last_comm_buffer_size must be above 0 MiB");
  }
  if (replica.parameters.empty()) fail_invalid("DataParallel needs a model with parameters");
  return replica.parameters[0].tensor.device();
}

}  // namespace

Reducer::Reducer(Replica replica, GroupPtr group, const DataParallelOptions& options,
                 Trigger trigger)
    : replica_(std::move(replica)),
      options_(options),
      trigger_(trigger),
      exchange_(std::move(group), checked_device(replica_, options)),
      is_trained_(replica_.parameters.size()) {
  const bool is_frozen =
      std::ranges::none_of(replica_.parameters, [](auto& p) { return p.tensor.requires_grad(); });
  if (exchange_.size() > 1 && !retired) {
    arrange();
    const at::NoGradGuard no_grad;
    copy_from_first_rank(exchange_, replica_);
  }
  if (trigger_ == Trigger::kBackward && is_frozen) {
    fail_invalid("DataParallel needs a parameter that requires a gradient, but all are frozen");
  }
  const std::scoped_lock lock(hooked().mutex);
  hooked().all.insert(this);
  if (trigger_ != Trigger::kBackward) return;
  for (const auto& p : replica_.parameters)
    hooked().owners.emplace(p.tensor.unsafeGetTensorImpl(), this);
}

Reducer::~Reducer() {
  const std::scoped_lock lock(hooked().mutex);
  hooked().all.erase(this);
  std::erase_if(hooked().owners, [&](const auto& entry) { return entry.second == this; });
}

Reducer* Reducer::hooked_on(const at::Tensor& parameter) {
  const std::scoped_lock lock(hooked().mutex);
  const auto found = hooked().owners.find(parameter.unsafeGetTensorImpl());
  return found == hooked().owners.end() ? nullptr : found->second;
}

void Reducer::retire_all() {
  retired = true;
  const std::scoped_lock lock(hooked().mutex);
  // Their buckets would take memory, and lend it to the gradients.
  for (Reducer* reducer : hooked().all) {
    const std::scoped_lock own_lock(reducer->mutex_);
    reducer->slots_.clear();
    reducer->buckets_.reset();
  }
}

bool Reducer::are_retired() { return retired; }

void Reducer::arrange() {
  const at::NoGradGuard no_grad;
  check_same_everywhere(
      exchange_, replica_,
      concat("the settings (buckets of ", std::to_string(options_.comm_buffer_size), " and ",
             std::to_string(options_.last_comm_buffer_size), " MiB, find_unused_parameters ",
             options_.find_unused_parameters ? "on" : "off", ')'));
  slots_.clear();
  trained_.clear();
  for (std::size_t i = 0; i < replica_.parameters.size(); ++i) {
    // A parameter keeps its place when it is frozen, so that freezing in turns costs nothing.
    if (replica_.parameters[i].tensor.requires_grad()) is_trained_[i] = true;
    if (is_trained_[i]) trained_.push_back(replica_.parameters[i]);
  }
  buckets_.emplace(exchange_, trained_, options_);
  slots_.resize(trained_.size());
  for (std::size_t i = 0; i < trained_.size(); ++i) {
    if (trigger_ != Trigger::kBackward || !trained_[i].tensor.requires_grad()) continue;
    slots_[i].hook =
        std::make_unique<GradientHook>(trained_[i].tensor, [this, i] { on_gradient(i); });
  }
}

const NamedTensor* Reducer::first_out_of_date() const {
  for (std::size_t i = 0; i < replica_.parameters.size(); ++i) {
    if (!is_trained_[i] && replica_.parameters[i].tensor.requires_grad()) {
      return &replica_.parameters[i];
    }
  }
  for (std::size_t i = 0; i < trained_.size(); ++i) {
    const at::Tensor& tensor = trained_[i].tensor;
    const at::Tensor& view = buckets_->view(i);
    const bool fits =
        !view.defined() ||
        (view.options().type_equal(tensor.options()) && view.device() == tensor.device() &&
         view.sizes() == tensor.sizes() &&
         (view.strides() == tensor.strides() || !tensor.is_non_overlapping_and_dense()));
    const bool watched = trigger_ != Trigger::kBackward || !tensor.requires_grad() ||
                         (slots_[i].hook && slots_[i].hook->is_attached_to(tensor));
    if (!fits || !watched) return &trained_[i];
  }
  return nullptr;
}

void Reducer::before_forward() {
  // Recomputation calls forward from inside backward.
  if (retired || exchange_.size() == 1 || !at::GradMode::is_enabled() || inside_backward()) return;
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  if (in_pass_) {
    fail_invalid("DataParallel on rank ", exchange_.rank(), ": the backward pass of step ", passes_,
                 " ended early, so its gradients were not reduced. Let its error end the worker");
  }
  if (first_out_of_date() != nullptr) arrange();
}

void Reducer::reduce() {
  if (retired || exchange_.size() == 1) return;
  const std::scoped_lock lock(mutex_);
  if (first_out_of_date() != nullptr) arrange();
  for (std::size_t i = 0; i < trained_.size(); ++i) {
    slots_[i].has_contribution = trained_[i].tensor.grad().defined();
  }
  begin_pass();
  end_pass();
}

void Reducer::set_traffic(const std::shared_ptr<const Traffic>& traffic) {
  const std::scoped_lock lock(mutex_);
  traffic_ = traffic;
}

void Reducer::reduce_accumulated() {
  const std::scoped_lock lock(mutex_);
  if (in_pass_ || std::ranges::none_of(slots_, &Slot::has_contribution)) return;
  begin_pass();
  end_pass();
}

void Reducer::on_gradient(std::size_t index) {
  const std::scoped_lock lock(mutex_);
  Slot& slot = slots_[index];
  if (trained_[index].tensor.grad().defined()) slot.has_contribution = true;
  const auto traffic = traffic_.lock();
  if (!synchronized_ || (traffic && traffic->is_held)) return;
  if (!in_pass_) {
    begin_pass();
    at_end_of_backward([this] {
      const std::scoped_lock end_lock(mutex_);
      end_pass();
    });
  }
  if (slot.is_put) {
    fail_invalid("DataParallel: parameter '", trained_[index].name,
                 "' got a second gradient in one backward pass, after its reduction began. If it "
                 "is shared between checkpointed parts, checkpoint with use_reentrant=False");
  }
  guarded([&] {
    put(index);
    if (!traffic || !traffic->avoids_overlap || !options_.find_unused_parameters)
      buckets_->start_full_buckets(true);
  });
}

void Reducer::begin_pass() {
  if (failure_) std::rethrow_exception(failure_);
  if (const NamedTensor* changed = first_out_of_date()) {
    fail_invalid("DataParallel: parameter '", changed->name,
                 "' was unfrozen, moved or converted, and forward has not been called on the "
                 "wrapper since. Call the wrapper, not the model inside it");
  }
  in_pass_ = true;
  guarded([&] {
    const auto traffic = traffic_.lock();
    buckets_->begin(traffic ? traffic->wire_type : std::nullopt);
    const auto checked = [&](auto& p) { return exchange_.compares_calls(p.tensor.device()); };
    if (!std::ranges::all_of(trained_, checked)) exchange_.call_the_roll();
    for (std::size_t i = 0; i < trained_.size(); ++i) {
      slots_[i].is_put = false;
      if (!trained_[i].tensor.requires_grad()) put(i);
    }
  });
}

void Reducer::put(std::size_t index) {
  Slot& slot = slots_[index];
  const at::Tensor& tensor = trained_[index].tensor;
  if (!slot.has_contribution && tensor.grad().defined()) slot.untouched = tensor.grad().clone();
  buckets_->put(index, tensor);
  slot.is_put = true;
}

void Reducer::end_pass() {
  const events::Spending spending(events::Use::kCommunication);
  const std::size_t count = trained_.size();
  // For each parameter, the kind of gradient that it has; then 1 + the last rank that lacks one.
  std::vector<std::int32_t> usage(2 * count);
  guarded([&] {
    for (std::size_t i = 0; i < count; ++i) {
      if (!slots_[i].is_put) put(i);
      if (slots_[i].has_contribution) {
        const at::Tensor& gradient = trained_[i].tensor.grad();
        usage[i] = gradient.defined() && !gradient.is_sparse() ? kDense : kSparse;
      } else if (trained_[i].tensor.requires_grad()) {
        usage[count + i] = exchange_.rank() + 1;
      }
    }
    buckets_->finish();
    usage = exchange_.maximum(usage);
    apply_usage(usage);
  });
  in_pass_ = false;
  ++passes_;
  if (options_.find_unused_parameters) return;

  std::vector<std::string> unused;
  for (std::size_t i = 0; i < count; ++i) {
    if (usage[count + i] == 0) continue;
    unused.push_back(concat('\'', trained_[i].name, "' on ",
                            usage[i] == 0 ? "any rank" : concat("rank ", usage[count + i] - 1)));
  }
  if (unused.empty()) return;
  const std::size_t total = unused.size();
  unused.resize(std::min<std::size_t>(total, 8));
  fail_invalid("DataParallel: in step ", passes_ - 1, " no gradient reached parameter ",
               join(unused, ", "), total > unused.size() ? concat(" (", total, " in all)") : "",
               ". If that is intended, freeze it or set find_unused_parameters");
}

void Reducer::apply_usage(const std::vector<std::int32_t>& usage) {
  for (std::size_t i = 0; i < trained_.size(); ++i) {
    const at::Tensor& tensor = trained_[i].tensor;
    const at::Tensor untouched = std::move(slots_[i].untouched);
    slots_[i].has_contribution = false;
    if (usage[i] == 0) {
      // It keeps what it had. A gradient of zeros in place of none would still move Adam.
      if (untouched.defined()) tensor.mutable_grad() = untouched;
    } else if (trained_[i].sparse_gradient) {
      const at::Tensor mean = exchange_.sparse_mean(tensor.grad(), tensor);
      tensor.mutable_grad() = usage[i] == kDense ? mean.to_dense() : mean;
    } else if (!tensor.grad().defined()) {
      tensor.mutable_grad() = buckets_->alias(i);
    }
  }
}

/// Runs communication. A failure there ends the Reducer, and gains the step and the likely reason.
void Reducer::guarded(const std::function<void()>& action) {
  const auto give_up = [this](ErrorKind kind, const std::string& cause) {
    const std::string absent = exchange_.name_absent_ranks(
        concat("convoy/reached/", replica_.parameters[0].name, '/', passes_));
    failure_ = std::make_exception_ptr(
        Error(kind, concat("DataParallel could not reduce the gradients of step ", passes_,
                           " on rank ", exchange_.rank(), ": ", cause, '.', absent,
                           " If a rank ran out of batches early, give all ranks the same number")));
    std::rethrow_exception(failure_);
  };
  try {
    const at::NoGradGuard no_grad;
    action();
  } catch (const Error& error) {
    give_up(error.kind(), error.what());
  } catch (const c10::DistError& error) {
    give_up(ErrorKind::kSystem, error.what_without_backtrace());
  } catch (const std::runtime_error& error) {  // Gloo's
    give_up(ErrorKind::kSystem, error.what());
  }
}

}  // namespace convoy::train
