#pragma once

// Sees torch's operators before they run, by the hook that torch has for profilers.
// tests/train/compat_test.cpp checks that it sees writes.

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>

#include <algorithm>

namespace convoy::train {

/// While it lives, every thread calls `before` ahead of each operator.
class OperatorWatch {
 public:
  using Callback = std::unique_ptr<at::ObserverContext> (*)(const at::RecordFunction&);

  explicit OperatorWatch(Callback before)
      : handle_(at::addGlobalCallback(at::RecordFunctionCallback(before).needsInputs(true).scopes(
            {at::RecordScope::FUNCTION}))) {}
  OperatorWatch(const OperatorWatch&) = delete;
  OperatorWatch& operator=(const OperatorWatch&) = delete;
  ~OperatorWatch() { at::removeCallback(handle_); }

 private:
  at::CallbackHandle handle_;
};

/// Whether the argument is, or holds, a tensor whose `storage_identity_of` is among those sought.
inline bool has_storage_among(const c10::IValue& argument, const auto& sought) {
  if (argument.isTensor())
    return sought.contains(argument.unsafeToTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  return argument.isList() && std::ranges::any_of(argument.toListRef(), [&](const auto& item) {
           return has_storage_among(item, sought);
         });
}

/// Whether the operator may write to one of those storages. Collectives do not declare their
/// writes.
inline bool may_write_to(const at::RecordFunction& call, const auto& storages) {
  std::optional<c10::FunctionSchema> schema;
  for (std::size_t index = 0; index < call.inputs().size(); ++index) {
    if (!has_storage_among(call.inputs()[index], storages)) continue;
    if (!schema) schema = call.operator_schema();
    if (!schema) return false;
    const c10::AliasInfo* alias = schema->arguments().at(index).alias_info();
    if ((alias != nullptr && alias->isWrite()) || schema->name().starts_with("c10d::")) return true;
  }
  return false;
}

}  // namespace convoy::train
