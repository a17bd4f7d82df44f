#pragma once

// The sum of sparse tensors: every rank gathers all the entries, and adds them up in rank order.
// That happens in host memory wherever the tensors are.

#include <ATen/core/Tensor.h>

#include "c10d_backend/carrier.h"

namespace optireduce::detail::pytorch {

/// How many entries a coalesced tensor has, and its shape.
at::Tensor outline_of(const at::Tensor& coalesced);

/// Gives each of `results` the sum or average of every rank's `mine`, which is coalesced and on
/// the CPU. Row r of `outlines` is rank r's outline.
void add_sparse_allreduce(const Carrier& carrier, at::TensorList results, const at::Tensor& mine,
                          const at::Tensor& outlines, ReduceOp op);

}  // namespace optireduce::detail::pytorch
