#pragma once

#include "cuda/collective.h"
#include "optireduce/communicator.h"

namespace optireduce::detail::gpu {

using cuda::Collective;

/// Makes a call whose buffers are in host memory.
inline Work start_on_host(Communicator& group, const Collective& call) {
  const CallSpec& spec = call.spec;
  const Reduction reduction{spec.type, spec.op, call.gradient};
  switch (spec.kind) {
    case CallKind::kAllreduce:
      return group.allreduce(call.output, spec.count, reduction);
    case CallKind::kReduceScatter:
      return group.reduce_scatter(call.input, call.output, spec.count, reduction);
    case CallKind::kAllGather:
      return group.all_gather(call.input, call.output, spec.count, spec.type);
    case CallKind::kBroadcast:
      return group.broadcast(call.output, spec.count, spec.type, spec.root);
    case CallKind::kBarrier:
      break;
  }
  return group.barrier();
}

}  // namespace optireduce::detail::gpu
