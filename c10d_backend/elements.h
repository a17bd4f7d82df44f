#pragma once

// How PyTorch's tensors and operators look to the core.

#include <cstddef>
#include <optional>

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "optireduce/types.h"

namespace optireduce::detail::pytorch {

/// Some tensors laid end to end. A complex number is two reals, and a type that the core does not
/// know is bytes.
struct Elements {
  DataType type;
  std::size_t count;
};

/// `tensors` must be movable.
Elements elements_of(at::TensorList tensors);

// The predicates below decide whether a call is ours. Ranks must decide alike, so they look only
// at what a collective requires to match, and never at strides or addresses.

/// At least one tensor, and all dense, of one type, and on the CPU or all on GPUs.
bool movable(at::TensorList tensors);

/// Movable, and the core has the arithmetic.
bool reducible(at::TensorList tensors, const c10d::ReduceOp& op);

/// At least one tensor, all sparse and otherwise as movable ones, and `op` is a sum or an average.
bool summable_sparse(at::TensorList tensors, const c10d::ReduceOp& op);

bool same_shape(at::TensorList tensors);

/// Both movable, and `whole` has the type of `part` and `ranks` times its length.
bool divides(at::TensorList whole, at::TensorList part, int ranks);

/// As `divides`, where `whole` lists each rank's tensors in turn, with the lengths of `part`'s.
bool lists_parts(at::TensorList whole, at::TensorList part, int ranks);

/// Both movable and of one type, where `parts` has a tensor for each rank and `own` is as long as
/// this rank's.
bool lists_own_part(at::TensorList parts, at::TensorList own, int rank, int ranks);

std::optional<ReduceOp> reduce_op_of(const c10d::ReduceOp& op);

}  // namespace optireduce::detail::pytorch
