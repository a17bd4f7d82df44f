#pragma once

#include <chrono>

#include "c10d_backend/call.h"
#include "c10d_backend/torch_device.h"
#include "gpu/gpu_group.h"

namespace optireduce::detail::pytorch {

/// A group's means of carrying GPU tensors. It serves one GPU, and others by way of that one.
struct GpuSide {
  GpuSide(Communicator& host, Rendezvous& rendezvous, const Communicator::Options& options,
          c10::Device home)
      : device(std::make_shared<TorchDevice>(home)), group(host, rendezvous, options, device) {}

  std::shared_ptr<TorchDevice> device;
  gpu::GpuGroup group;
};

/// Starts the parts of one call, whose buffers are in host memory or on the group's GPU.
class Carrier {
 public:
  /// `gpu` is null for host memory.
  Carrier(Call& call, Communicator& host, GpuSide* gpu, std::chrono::milliseconds patience);

  int rank() const { return host_.rank(); }
  int size() const { return host_.size(); }
  Call& call() const { return call_; }
  Staging& staging() const { return call_.staging(); }

  void add(const gpu::Collective& part) const;

 private:
  Call& call_;
  Communicator& host_;
  GpuSide* gpu_;
  std::chrono::milliseconds patience_;
};

}  // namespace optireduce::detail::pytorch
