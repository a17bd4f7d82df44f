#include "optireduce/sharding/gpu.h"

#include <dlfcn.h>

#include <filesystem>

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "cuda/library.h"
#include "cuda/nccl_group.h"

namespace optireduce::sharding {
namespace {

namespace cuda_layer = optireduce::detail::cuda;

std::filesystem::path torch_library_folder() {
  Dl_info libtorch{};
  ::dladdr(reinterpret_cast<void*>(&at::globalContext), &libtorch);
  return std::filesystem::path(libtorch.dli_fname != nullptr ? libtorch.dli_fname : "")
      .parent_path();
}

/// At least 1. Throws an Error that says why there is no GPU.
int load_gpus() {
  // First, because it fails at once, while PyTorch's library takes a second to load.
  const cuda_layer::Library driver("libcuda.so.1", "no GPU: NVIDIA's driver is not installed");
  const cuda_layer::Library torch(torch_library_folder() / "libtorch_cuda.so",
                                  "no GPU: this PyTorch has no CUDA");
  const int count = c10::impl::VirtualGuardImpl(at::kCUDA).deviceCount();
  if (count == 0) {
    throw Error("no GPU: PyTorch finds none; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  if (!at::hasCUDA()) {
    throw Error(
        "no GPU: libtorch looked for CUDA before it was loaded; call use_gpu or gpu_count first");
  }
  return count;
}

}  // namespace

int gpu_count() {
  try {
    return load_gpus();
  } catch (const Error&) {
    return 0;
  }
}

c10::Device use_gpu(int index) {
  if (const int count = load_gpus(); index < 0 || index >= count) {
    throw Error(c10::str("no GPU ", index, ": this process sees ", count));
  }
  const c10::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(index));
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(device);
  return device;
}

void require_nccl() {
  gpu_count();  // So that the NCCL which is found is PyTorch's.
  cuda_layer::nccl_version();
}

}  // namespace optireduce::sharding
