#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

namespace optireduce::detail::pytorch {

/// The GPUs that one call's tensors are on. With none, all here runs plainly on the CPU.
class Gpus {
 public:
  void add(at::TensorList tensors);
  void add(c10::Device device);

  const std::vector<c10::Device>& devices() const { return devices_; }

  /// Records an event on the caller's stream of each. The result tells whether all have passed.
  std::function<bool()> mark() const;

  /// Runs `action` with a side stream current on each, so that what it queues does not wait behind
  /// all that the caller has queued since the call.
  void aside(c10::function_ref<void()> action) const;

  /// Waits for the current stream of each.
  void synchronize() const;

 private:
  std::vector<c10::Device> devices_;
};

/// Tells the caching allocator that `stream` uses the memory too, which it will then not
/// hand out again before that stream is done with it.
void record_use(const c10::Storage& memory, const c10::Stream& stream);

}  // namespace optireduce::detail::pytorch
