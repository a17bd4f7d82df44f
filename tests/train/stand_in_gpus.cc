// Preloaded into optireduce-train, it offers the devices of tests/gpu/fake as the host's GPUs.

#include <c10/core/impl/VirtualGuardImpl.h>

#include "optireduce/sharding/gpu.h"

namespace optireduce::sharding {

int gpu_count() {
  return c10::impl::VirtualGuardImpl(c10::kPrivateUse1).deviceCount();
}

c10::Device use_gpu(int index) {
  const c10::Device device(c10::kPrivateUse1, static_cast<c10::DeviceIndex>(index));
  c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
  return device;
}

/// The real one would load PyTorch's NCCL ahead of the stand-in.
void require_nccl() {}

}  // namespace optireduce::sharding
