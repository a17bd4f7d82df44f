// The operators of PyTorch's device "fake". Each runs on the CPU, and its result arrives late.

#include <optional>

#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "tests/gpu/fake/torch_streams.h"

namespace optireduce::fake {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard there(device);
  return at::Tensor(at::detail::empty_strided_generic(sizes, strides, device_allocator(), kKeys,
                                                      c10::dtype_or_default(type)));
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard there(device);
  return at::Tensor(at::detail::empty_generic(sizes, device_allocator(), kKeys,
                                              c10::dtype_or_default(type), format));
}

/// Loses the values if it grows, which only results do.
const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const std::size_t bytes = tensor.nbytes() + tensor.storage_offset() * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) reallocate(tensor.storage(), bytes);
  return tensor;
}

at::Tensor& set_storage(at::Tensor& tensor, at::Storage storage, std::int64_t offset,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

/// The same memory as the host sees it. As for a kernel, nothing keeps it alive.
at::Tensor raw_view(const at::Tensor& tensor) {
  void* const data = tensor.is_cpu() ? tensor.data_ptr() : flip(tensor.data_ptr());
  return at::from_blob(data, tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  const c10::InferenceMode unseen;
  LateStream& stream = current_stream(to.is_cpu() ? from.device() : to.device());
  const bool between_gpus = !from.is_cpu() && !to.is_cpu() && from.device() != to.device();
  if (between_gpus) current_stream(from.device()).synchronize();
  // PyTorch keeps pinned memory until its copy is done, and a blocking copy needs it no longer.
  const at::Tensor pinned = non_blocking ? (from.is_cpu() ? from : to) : at::Tensor();
  const at::Tensor source =
      from.is_cpu() && !non_blocking ? raw_view(from).clone() : raw_view(from);
  stream.queue([source, target = raw_view(to),
                kept = pinned.defined() && pinned.is_cpu() ? pinned.storage() : c10::Storage()] {
    const c10::InferenceMode unseen_too;
    target.copy_(source);
    return true;
  });
  if (between_gpus || (to.is_cpu() && !non_blocking)) stream.synchronize();
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy(from, to.resize_(from.sizes()), false);
}

/// Module::to needs this, which PyTorch grants only to its own devices.
bool can_swap_data(const at::Tensor& one, const at::Tensor& other) {
  return one.layout() == other.layout();
}

/// Refuses operands on different devices, as CUDA does.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<at::Device> device;
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (!argument.isTensor()) continue;
    const at::Tensor& tensor = argument.toTensor();
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) continue;
    TORCH_CHECK(device.value_or(tensor.device()) == tensor.device(), op.schema().name(),
                " expected all tensors to be on the same device");
    device = tensor.device();
  }
  at::native::cpu_fallback(op, stack);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  library.impl("_sparse_coo_tensor_with_dims", at::native::new_with_dims_sparse);
  library.impl("_sparse_coo_tensor_with_dims_and_tensors",
               at::native::new_with_dims_and_tensor_sparse_symint);
  library.impl("empty.memory_format", at::native::empty_sparse_symint);
  library.impl("copy_", at::native::copy_sparse_wrapper_);
  library.impl("copy_sparse_to_sparse_", at::native::copy_sparse_);
  library.impl("sparse_dim", at::native::sparse_dim_sparse);
  library.impl("dense_dim", at::native::dense_dim_sparse);
  library.impl("_nnz", at::native::_nnz_sparse);
  library.impl("is_coalesced", at::native::is_coalesced_sparse);
  library.impl("_coalesced_", at::native::_coalesced_sparse_);
  library.impl("_indices", at::native::_indices_sparse);
  library.impl("_values", at::native::_values_sparse);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}
// NOLINTEND(readability-identifier-naming)

}  // namespace optireduce::fake
