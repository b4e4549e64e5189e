#pragma once

#include <ATen/core/ivalue.h>

#include <concepts>
#include <functional>
#include <map>
#include <string>

namespace torch::nn {
class Module;
}
namespace torch::optim {
class LRScheduler;
class Optimizer;
}  // namespace torch::optim

namespace convoy {
class DistributedOptimizer;
namespace train {
class UpdatePipeline;
}

namespace detail {

struct StateEntry {
  /// The tensors in the result are the live ones.
  std::function<c10::IValue()> get;
  std::function<void(const c10::IValue&)> set;
  /// Throws if `set` would. It gets the entry's name.
  std::function<void(const c10::IValue&, const std::string&)> check;
  torch::nn::Module* module = nullptr;
  torch::optim::Optimizer* optimizer = nullptr;
  train::UpdatePipeline* pipeline = nullptr;  ///< Of a DistributedOptimizer.
  bool keeps_tensors = true;                  ///< Otherwise `set` only reads them.
  bool is_per_rank = false;
  bool is_scheduler = false;
};

template <typename T>
void assign(T& target, const c10::IValue& value) {
  if constexpr (std::is_same_v<T, c10::IValue>) {
    target = value;
  } else if constexpr (std::is_same_v<T, std::string>) {
    target = value.toStringRef();
  } else if constexpr (std::is_arithmetic_v<T>) {
    target = value.toScalar().to<T>();
  } else if constexpr (requires { target.emplace_back(); }) {
    target.clear();
    for (const c10::IValue& item : value.toListRef()) assign(target.emplace_back(), item);
  } else {
    target = value.to<T>();
  }
}

}  // namespace detail

/// One thing to save and to restore. It refers to its object, which must outlive it.
///
/// An IValue may hold None, booleans, numbers, strings, tensors, and lists, tuples and dicts of
/// those.
class Stateful {
 public:
  // NOLINTBEGIN(*-explicit-*)
  Stateful(torch::nn::Module& module);
  /// A ModuleHolder, a shared_ptr or a DataParallel.
  template <typename Holder>
    requires std::convertible_to<decltype(std::declval<Holder&>().operator->()), torch::nn::Module*>
  Stateful(Holder& holder) : Stateful(static_cast<torch::nn::Module&>(*holder.operator->())) {}

  /// One of LibTorch's six optimizers.
  Stateful(torch::optim::Optimizer& optimizer);
  Stateful(DistributedOptimizer& optimizer);
  Stateful(torch::optim::LRScheduler& scheduler);

  /// A load fills it in place.
  Stateful(const at::Tensor& tensor);

  /// A variable: a number, a string, an IValue, or a vector of those or of tensors.
  template <typename T>
    requires std::constructible_from<c10::IValue, const T&>
  Stateful(T* variable)
      : entry_{.get = [variable] { return c10::IValue(*variable); },
               .set = [variable](const c10::IValue& value) { detail::assign(*variable, value); },
               .check =
                   [](const c10::IValue& value, const std::string&) {
                     T trial{};
                     detail::assign(trial, value);
                   }} {}

  /// Anything with `IValue state_dict()` and `load_state_dict(const IValue&)`.
  template <typename T>
    requires requires(T& object) { object.load_state_dict(c10::IValue(object.state_dict())); }
  Stateful(T& object)
      : entry_{.get = [&object] { return c10::IValue(object.state_dict()); },
               .set = [&object](const c10::IValue& value) { object.load_state_dict(value); }} {}
  // NOLINTEND(*-explicit-*)

  /// Not for users.
  [[nodiscard]] const detail::StateEntry& entry() const { return entry_; }

 private:
  friend Stateful per_rank(Stateful value);
  detail::StateEntry entry_;
};

/// Marks a value that differs between ranks. Each saves its own, and gets that back. A rank that
/// the checkpoint does not have keeps what it has.
inline Stateful per_rank(Stateful value) {
  value.entry_.is_per_rank = true;
  return value;
}

/// As in `{{"model", model}, {"optimizer", optimizer}, {"best", &best}}`.
using State = std::map<std::string, Stateful>;

}  // namespace convoy
