#include "sharding/activations/store.h"

#include <algorithm>
#include <utility>

#include <c10/util/accumulate.h>

#include "optireduce/log.h"
#include "sharding/collectives.h"

namespace optireduce::sharding::detail {
namespace {

constexpr std::int64_t kCacheLine = 64;

std::int64_t padded_bytes(const at::Tensor& tensor) {
  return (static_cast<std::int64_t>(tensor.nbytes()) + kCacheLine - 1) / kCacheLine * kCacheLine;
}

void log_warning(const char* message) {
  optireduce::detail::log(LogLevel::kWarning, message);
}

}  // namespace

ActivationStore::ActivationStore(const ActivationOptions& options, std::optional<Group> same_copy)
    : options_(options) {
  if (options.number_checkpoints < 0) {
    throw Error(
        c10::str("number_checkpoints must be at least 0, not ", options.number_checkpoints));
  }
  if (options.partition_activations && same_copy && same_copy->size() > 1) {
    same_copy_ = std::move(same_copy);
  } else if (options.partition_activations) {
    log_warning(
        "partition_activations saves nothing without a group of ranks that hold the same copy");
  }
  if (options.contiguous_memory_optimization) {
    leases_.resize(options.number_checkpoints);
    if (leases_.empty())
      log_warning("contiguous_memory_optimization does nothing without number_checkpoints");
  } else if (options.number_checkpoints > 0) {
    log_warning("number_checkpoints does nothing without contiguous_memory_optimization");
  }
}

Tensors ActivationStore::keep(const Tensors& inputs) {
  Tensors kept;
  kept.reserve(inputs.size());
  for (const at::Tensor& input : inputs) {
    if (options_.cpu_checkpointing && input.is_cpu() && !std::exchange(warned_of_host_, true)) {
      log_warning(
          "cpu_checkpointing saves nothing here, because the model already computes on the CPU");
    }
    const at::Tensor share = same_copy_ ? own_share(input) : input.detach();
    kept.push_back(options_.cpu_checkpointing ? share.cpu() : share);
  }
  if (!leases_.empty() && !kept.empty() && !move_into_slot(kept) &&
      !std::exchange(warned_of_room_, true)) {
    log_warning(
        "a checkpoint is kept outside the contiguous buffer: there are more than "
        "number_checkpoints, or its inputs are larger than the first one's");
  }
  return kept;
}

at::Tensor ActivationStore::own_share(const at::Tensor& input) const {
  const std::int64_t length = (input.numel() + same_copy_->size() - 1) / same_copy_->size();
  const std::int64_t start = same_copy_->rank() * length;
  const at::Tensor values = input.detach().reshape(-1).slice(0, start, start + length);
  at::Tensor share = at::zeros({length}, input.options());
  share.narrow(0, 0, values.numel()).copy_(values);
  return share;
}

bool ActivationStore::move_into_slot(Tensors& kept) {
  std::int64_t bytes = 0;
  for (const at::Tensor& tensor : kept) bytes += padded_bytes(tensor);
  // The slots take their size from the first call that finds them all free.
  const auto is_free = [](const std::weak_ptr<void>& lease) { return lease.expired(); };
  if ((!buffer_.defined() || buffer_.size(1) < bytes) && std::ranges::all_of(leases_, is_free)) {
    buffer_ = at::empty({std::ssize(leases_), bytes}, kept.front().options().dtype(at::kByte));
  }
  const auto slot = std::ranges::find_if(leases_, is_free);
  if (slot == leases_.end() || buffer_.size(1) < bytes) return false;

  const auto lease = std::make_shared<at::Tensor>(buffer_[slot - leases_.begin()]);
  *slot = lease;
  auto* place = static_cast<std::byte*>(lease->data_ptr());
  for (at::Tensor& tensor : kept) {
    const auto hold_lease = [lease](void* /*data*/) {};
    tensor = at::from_blob(place, tensor.sizes(), hold_lease,
                           tensor.options().device(buffer_.device()), buffer_.device())
                 .copy_(tensor);
    place += padded_bytes(tensor);
  }
  return true;
}

at::Tensor ActivationStore::restore(const at::Tensor& kept, const Original& original) const {
  at::Tensor input = kept.to(original.device);
  if (same_copy_) {
    const at::Tensor whole = at::empty({input.numel() * same_copy_->size()}, input.options());
    start_all_gather(*same_copy_, whole, input)->wait();
    input = whole.narrow(0, 0, c10::multiply_integers(original.sizes)).view(original.sizes);
  }
  return input.detach().set_requires_grad(original.requires_grad);
}

}  // namespace optireduce::sharding::detail
