#pragma once

#include <c10/core/Device.h>

// These load PyTorch's CUDA library where there is a driver, so a program need not link it. Call
// one of the first two before anything else in libtorch, which looks for CUDA only once.

namespace optireduce::sharding {

/// How many GPUs this process can train on. It is 0 without a driver, or on a CPU-only PyTorch.
int gpu_count();

/// Makes a GPU the calling thread's, or throws an Error that says why there is none. `index` counts
/// within CUDA_VISIBLE_DEVICES.
c10::Device use_gpu(int index);

/// Throws an Error that says why NCCL cannot be loaded, if it cannot.
void require_nccl();

}  // namespace optireduce::sharding
