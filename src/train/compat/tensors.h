#pragma once

// The private parts of torch's tensors that Convoy needs. tests/train/compat_test.cpp checks that
// torch behaves as each comment says.

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace convoy::train {

/// Equal for two handles of one tensor, and different for a view. Tensors have no hash of their
/// own.
inline void* identity_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

/// Equal for a tensor and its views.
inline const void* storage_identity_of(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

/// False for a tensor whose elements are not in its own storage: a sparse or meta tensor, or a
/// Python subclass that wraps other tensors.
inline bool has_plain_memory(const at::Tensor& tensor) {
  return !at::isTensorSubclassLike(tensor) && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && (tensor.numel() == 0 || tensor.storage().nbytes() > 0);
}

/// Whether it is of a Python subclass that runs torch's operators itself, and so may have no
/// memory.
inline bool is_dispatched_in_python(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

/// Grows with each change in place, so it shows a change without reading the tensor.
inline std::int64_t version_of(const at::Tensor& tensor) { return tensor._version(); }

/// Returns the counter that `version_of` reads. Holding the counter does not keep the tensor alive.
inline c10::VariableVersion version_counter_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->version_counter();
}

/// A sparse tensor's own indices and values. The public functions demand a coalesced tensor.
inline at::Tensor raw_indices_of(const at::Tensor& sparse) { return sparse._indices(); }
inline at::Tensor raw_values_of(const at::Tensor& sparse) { return sparse._values(); }

/// Makes a sparse tensor without the public function's check, which waits for the device.
inline at::Tensor unchecked_sparse(const at::Tensor& indices, const at::Tensor& values,
                                   at::IntArrayRef shape, const at::TensorOptions& options) {
  return at::_sparse_coo_tensor_unsafe(indices, values, shape, options);
}

/// The fused kernel of torch's GradScaler. It multiplies the gradients by `factor`, and sets
/// `found` to 1 if any of them is not finite.
inline void unscale_and_check(at::TensorList gradients, at::Tensor& found,
                              const at::Tensor& factor) {
  at::_amp_foreach_non_finite_check_and_unscale_(gradients, found, factor);
}

/// Turns autocast off for all kinds of device. LibTorch has no public guard for that.
class NoAutocastGuard {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

}  // namespace convoy::train
