// The device's operators: allocation, views and copies, and torch's CPU kernels for all the rest.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "accelerator/simulator.h"

namespace simulator {
namespace {

using at::Tensor;
using std::optional;

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> type, optional<at::Layout> /*layout*/,
             optional<at::Device> /*device*/, optional<bool> /*pin*/,
             optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, device_allocator(), kKeys, c10::dtype_or_default(type),
                                   format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> type,
                     optional<at::Layout> /*layout*/ = {}, optional<at::Device> /*device*/ = {},
                     optional<bool> /*pin*/ = {}) {
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kKeys,
                                           c10::dtype_or_default(type));
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the operator's signature demands it.
const Tensor& resize_tensor(const Tensor& self, at::IntArrayRef sizes,
                            optional<at::MemoryFormat> format) {
  if (self.sizes() == sizes && !format) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  const std::size_t bytes = (self.storage_offset() + self.numel()) * self.itemsize();
  if (bytes > self.storage().nbytes()) resize_storage(self.storage(), bytes);
  return self;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

/// As in CUDA, only a non-blocking copy from or to pinned memory is wholly asynchronous.
Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  const c10::StreamId stream = current_stream();
  if (to.is_cpu()) {
    counters().bytes_to_host += static_cast<std::int64_t>(from.nbytes());
    if (stream == 0)
      counters().bytes_to_host_on_default_stream += static_cast<std::int64_t>(from.nbytes());
    const auto on_its_way = std::make_shared<Tensor>();
    enqueue(
        stream,
        [on_its_way, from = behind(from)] { return (*on_its_way = from.clone()).defined(); },
        [on_its_way, to = to.variable_data()] { to.copy_(*on_its_way); });
    if (!non_blocking || !is_pinned(to.const_data_ptr())) wait_from_host(end_of(stream));
    return to;
  }
  const Tensor source = !from.is_cpu()                     ? behind(from)
                        : is_pinned(from.const_data_ptr()) ? from.variable_data()
                                                           : from.detach().clone();
  enqueue(stream, [source, to = behind(to)] { return to.copy_(source).defined(); });
  if (from.is_cpu() && !non_blocking) wait_from_host(end_of(stream));
  return to;
}

/// Replaces every tensor in an argument or a result.
c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& map) {
  if (value.isTensor()) return value.toTensor().defined() ? map(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, map));
  return mapped;
}

/// Lets a CPU kernel draw from the device's generator, since not all kernels take one.
void swap_generators() {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  at::Generator device = device_generator();
  const Tensor state = host.get_state();
  host.set_state(device.get_state());
  device.set_state(state);
}

bool makes_the_host_wait(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) ||
         (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index");
}

/// One call of an operator, with CPU tensors over the memory of its arguments.
struct Call {
  Call(const c10::OperatorHandle& op, const torch::jit::Stack& arguments) {
    const auto& formals = op.schema().arguments();
    const bool takes_host_indices = op.schema().name().find("index") != std::string::npos;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const bool is_written =
          formals[i].alias_info() != nullptr && formals[i].alias_info()->isWrite();
      stack.push_back(map_tensors(arguments[i], [&](const Tensor& tensor) {
        if (tensor.is_cpu()) {
          TORCH_CHECK(tensor.dim() == 0 || takes_host_indices, op.schema().name(),
                      ": Expected all tensors to be on the same device, but one is on the CPU");
          return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
        }
        auto& [original, alias] = aliases[tensor.unsafeGetTensorImpl()];
        if (!alias.defined()) std::tie(original, alias) = std::pair(tensor, behind(tensor));
        if (is_written && tensor.numel() == 0) resized.push_back(tensor.unsafeGetTensorImpl());
        return alias;
      }));
      if (stack.back().isDevice()) stack.back() = at::Device(at::kCPU);
    }
  }

  torch::jit::Stack stack;
  std::map<const void*, std::pair<Tensor, Tensor>> aliases;
  std::vector<const void*> resized;  ///< Empty outputs, which the kernel may give a size.
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  Call call(op, arguments);
  const bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  const bool only_writes =
      std::ranges::all_of(schema.returns(), [](auto& result) { return result.alias_info(); });
  if (only_writes && call.resized.empty() && !is_random && !is_idle(current_stream())) {
    enqueue(current_stream(), [op, queued = call.stack]() mutable {
      op.callBoxed(queued);
      return true;
    });
  } else {
    make_way_for_kernel();
    if (makes_the_host_wait(op)) wait_from_host(end_of(current_stream()));
    if (is_random) swap_generators();
    op.callBoxed(call.stack);
    if (is_random) swap_generators();
    for (const void* key : call.resized) {
      const auto& [original, alias] = call.aliases[key];
      behind(resize_tensor(original, alias.sizes(), {})).copy_(alias);
    }
  }

  for (std::size_t i = 0; i < schema.returns().size(); ++i) {
    const c10::AliasInfo* alias = schema.returns()[i].alias_info();
    if (alias == nullptr) {
      stack->push_back(map_tensors(call.stack[i], [](const Tensor& result) {
        const Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
        Tensor made = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type());
        behind(made).copy_(dense);
        return made;
      }));
      continue;
    }
    TORCH_CHECK(alias->isWrite(), "the simulated device lacks the view ", schema.name());
    const auto written = std::ranges::find_if(schema.arguments(), [&](const c10::Argument& formal) {
      return formal.alias_info() != nullptr && *formal.alias_info() == *alias;
    });
    stack->push_back(arguments[written - schema.arguments().begin()]);
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_tensor);
  library.impl("_copy_from", copy);
  library.impl("record_stream", [](Tensor& /*tensor*/, at::Stream /*stream*/) {});
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("set_.source_Storage",
               static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  // Torch's generic forms of these expect more of a device, or round unlike the CPU's.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

}  // namespace simulator
