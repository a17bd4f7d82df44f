#include "c10d_backend/collectives.h"

#include <cstdint>
#include <span>

#include <ATen/core/LegacyTypeDispatch.h>

#include "c10d_backend/elements.h"

namespace optireduce::detail::pytorch {
namespace {

using Use = Staging::Use;

/// Flattens one rank's part of `whole`. The core allows the two to overlap only where the part is
/// in its own place, while PyTorch allows it anywhere.
std::byte* flatten_part(const Carrier& carrier, at::TensorList part, Use use,
                        const std::byte* whole) {
  Staging& staging = carrier.staging();
  if (part.size() == 1) {
    const auto begin = reinterpret_cast<std::uintptr_t>(whole);
    const auto at = reinterpret_cast<std::uintptr_t>(part.front().const_data_ptr());
    const std::size_t bytes = part.front().nbytes();
    const bool overlaps = at < begin + bytes * carrier.size() && begin < at + bytes;
    if (overlaps && at != begin + bytes * carrier.rank()) return bytes_of(staging.copy(part, use));
  }
  return staging.flatten(part, use);
}

at::Tensor apply(ReduceOp op, const at::Tensor& left, const at::Tensor& right) {
  switch (op) {
    case ReduceOp::kProduct:
      return left.mul(right);
    case ReduceOp::kMin:
      return left.minimum(right);
    case ReduceOp::kMax:
      return left.maximum(right);
    case ReduceOp::kBitAnd:
      return left.bitwise_and(right);
    case ReduceOp::kBitOr:
      return left.bitwise_or(right);
    case ReduceOp::kBitXor:
      return left.bitwise_xor(right);
    default:
      return left.add(right);
  }
}

}  // namespace

void add_allreduce(const Carrier& carrier, at::TensorList tensors, ReduceOp op, bool gradient) {
  const auto [type, count] = elements_of(tensors);
  std::byte* data = carrier.staging().flatten(tensors, Use::kReadWrite);
  carrier.add({{CallKind::kAllreduce, type, op, 0, count}, data, data, gradient});
}

void add_reduce_scatter(const Carrier& carrier, at::TensorList part, at::TensorList whole,
                        ReduceOp op, bool gradient) {
  const auto [type, count] = elements_of(part);
  const std::byte* input = carrier.staging().flatten(whole, Use::kRead);
  std::byte* output = flatten_part(carrier, part, Use::kWrite, input);
  carrier.add({{CallKind::kReduceScatter, type, op, 0, count}, input, output, gradient});
}

void add_all_gather(const Carrier& carrier, at::TensorList whole, at::TensorList part) {
  const auto [type, count] = elements_of(part);
  std::byte* output = carrier.staging().flatten(whole, Use::kWrite);
  const std::byte* input = flatten_part(carrier, part, Use::kRead, output);
  carrier.add({{.kind = CallKind::kAllGather, .type = type, .count = count}, input, output});
}

void add_broadcast(const Carrier& carrier, at::TensorList tensors, int root) {
  const auto [type, count] = elements_of(tensors);
  std::byte* data =
      carrier.staging().flatten(tensors, root == carrier.rank() ? Use::kRead : Use::kWrite);
  const auto sender = static_cast<std::uint16_t>(root);
  carrier.add({{CallKind::kBroadcast, type, ReduceOp::kSum, sender, count}, data, data});
}

void add_reduce(const Carrier& carrier, at::TensorList tensors, ReduceOp op, int root) {
  const auto [type, count] = elements_of(tensors);
  std::byte* data = root == carrier.rank() ? carrier.staging().flatten(tensors, Use::kReadWrite)
                                           : bytes_of(carrier.staging().copy(tensors, Use::kRead));
  carrier.add({{CallKind::kAllreduce, type, op, 0, count}, data, data});
}

void add_uneven_reduce_scatter(const Carrier& carrier, const at::Tensor& output,
                               at::TensorList parts, ReduceOp op) {
  const at::AutoDispatchBelowADInplaceOrView unseen;
  const at::Tensor whole = carrier.staging().copy(parts, Use::kRead);
  std::int64_t offset = 0;
  for (const at::Tensor& part : parts.slice(0, carrier.rank())) offset += part.numel();
  carrier.staging().deliver(whole.narrow(0, offset, output.numel()).view(output.sizes()), output);
  add_allreduce(carrier, whole, op, false);
}

void add_replicated_allreduce(const Carrier& carrier, at::TensorList replicas, ReduceOp op) {
  const at::Tensor total = combine(replicas, op);
  add_allreduce(carrier, total, op, false);
  for (const at::Tensor& replica : replicas) carrier.staging().deliver(total, replica);
}

void add_replicated_all_gather(const Carrier& carrier,
                               const std::vector<std::vector<at::Tensor>>& wholes,
                               at::TensorList part) {
  add_all_gather(carrier, wholes.front(), part);
  for (const std::vector<at::Tensor>& replica : std::span(wholes).subspan(1)) {
    for (std::size_t i = 0; i < replica.size(); ++i) {
      carrier.staging().deliver(wholes.front()[i], replica[i]);
    }
  }
}

at::Tensor combine(at::TensorList replicas, ReduceOp op) {
  const at::AutoDispatchBelowADInplaceOrView unseen;
  at::Tensor total = replicas.front();
  for (const at::Tensor& replica : replicas.slice(1))
    total = apply(op, total, replica.to(total.device()));
  return total;
}

}  // namespace optireduce::detail::pytorch
