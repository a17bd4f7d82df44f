#include "c10d_backend/carrier.h"

namespace optireduce::detail::pytorch {

Carrier::Carrier(Call& call, Communicator& host, GpuSide* gpu, std::chrono::milliseconds patience)
    : call_(call), host_(host), gpu_(gpu), patience_(patience) {
  if (gpu == nullptr) return;
  call.gpus().add(gpu->device->device());
  call.staging().set_home(gpu->device->device());
}

void Carrier::add(const gpu::Collective& part) const {
  if (gpu_ == nullptr) return call_.add(gpu::start_on_host(host_, part));
  for (const c10::Stream& stream : gpu_->device->streams()) {
    for (const c10::Storage& buffer : staging().buffers()) record_use(buffer, stream);
  }
  // Marked only now, since staging may have queued copies.
  call_.add(gpu_->group.post(part, call_.gpus().mark(), patience_));
}

}  // namespace optireduce::detail::pytorch
