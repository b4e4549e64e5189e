#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <tuple>
#include <vector>

namespace torch::nn {
class Module;
}

namespace convoy {
namespace detail {

using Forward = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

bool is_recomputed(const torch::nn::Module& module);
std::vector<at::Tensor> recompute(const std::vector<const torch::nn::Module*>& modules,
                                  Forward forward, const std::vector<at::Tensor>& inputs);

/// Calls `action` on each tensor that is defined, also inside optionals, tuples and containers.
template <typename Value, typename Action>
void for_each_tensor(Value& value, const Action& action) {
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    if (value.defined()) action(value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value) for_each_tensor(*value, action);
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    std::apply([&](auto&... items) { (for_each_tensor(items, action), ...); }, value);
  } else if constexpr (requires { &*value.begin(); }) {
    for (auto& item : value) for_each_tensor(item, action);
  }
}

/// Whether `for_each_tensor` finds all the tensors that such a value can hold.
template <typename Value>
constexpr bool is_transparent() {
  if constexpr (requires { typename Value::value_type; }) {
    return is_transparent<std::remove_const_t<typename Value::value_type>>();
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    return []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      return (is_transparent<std::remove_const_t<std::tuple_element_t<kIndex, Value>>>() && ...);
    }(std::make_index_sequence<std::tuple_size_v<Value>>());
  } else {
    return std::is_same_v<Value, at::Tensor> || std::is_arithmetic_v<Value> ||
           std::is_enum_v<Value>;
  }
}

/// Takes the tensors out of `value`, and leaves empty placeholders that hold no memory and no
/// graph.
template <typename Value>
std::vector<at::Tensor> take_tensors(Value& value) {
  std::vector<at::Tensor> tensors;
  for_each_tensor(value, [&](at::Tensor& tensor) {
    tensors.push_back(std::exchange(tensor, tensor.new_empty({0})));
  });
  return tensors;
}

template <typename Value>
Value with_tensors(Value value, const std::vector<at::Tensor>& tensors) {
  auto next = tensors.begin();
  for_each_tensor(value, [&](at::Tensor& tensor) { tensor = *next++; });
  return value;
}

}  // namespace detail

/// `module->forward(arguments...)`. If a strategy's `recompute` names the module, what it computes
/// inside is not kept, but computed again for the backward pass.
///
/// LibTorch has no hooks on a module's `forward`, so a model calls its submodules through this. The
/// members of a Sequential need no such call. `module` is a ModuleHolder or a shared_ptr. The
/// arguments are copied. They and the result may hold tensors in optionals, tuples and containers.
/// Only the result carries gradients: a tensor that `forward` leaves in a member has none.
template <typename Holder, typename... Arguments>
auto recomputable(Holder module, Arguments... arguments) {
  const torch::nn::Module* base = module.operator->();
  if (!detail::is_recomputed(*base)) return module->forward(std::move(arguments)...);

  using Result = decltype(module->forward(arguments...));
  static_assert(detail::is_transparent<Result>(),
                "recompute cannot find the tensors in this result. Return a tuple or a container");
  std::tuple form(std::move(arguments)...);
  const std::vector<at::Tensor> inputs = detail::take_tensors(form);
  const auto result = std::make_shared<std::optional<Result>>();
  const auto forward = [module, form, result](const std::vector<at::Tensor>& tensors) mutable {
    return detail::take_tensors(
        result->emplace(std::apply([&](const auto&... given) { return module->forward(given...); },
                                   detail::with_tensors(form, tensors))));
  };
  const std::vector<at::Tensor> outputs = detail::recompute({base}, forward, inputs);
  return detail::with_tensors(**result, outputs);
}

}  // namespace convoy
