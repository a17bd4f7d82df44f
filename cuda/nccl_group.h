#pragma once

#include <memory>
#include <string>

#include "cuda/collective.h"
#include "cuda/device.h"

namespace optireduce::detail::cuda {

/// One rank's NCCL communicator, for one thread at a time. Destroying it aborts its pending calls.
class NcclGroup {
 public:
  virtual ~NcclGroup() = default;

  /// Queues a call, other than a barrier. Nothing checks that the ranks agree on it.
  virtual void start(const Collective& call, Stream& stream) = 0;

  /// Throws if a pending call has failed, which leaves its stream busy for ever.
  virtual void check() = 0;
};

/// NCCL cannot reduce booleans or 16-bit integers, and has no bitwise operations.
bool nccl_supports(const CallSpec& spec);

/// Such as "2.28.9". Throws an Error that says why there is no NCCL.
std::string nccl_version();

/// One rank makes it, and gives it to the others.
std::string make_nccl_id();

/// Joins with the calling thread's GPU, which no other rank may have. Blocks until all ranks have.
std::unique_ptr<NcclGroup> join_nccl(const std::string& id, int rank, int size);

}  // namespace optireduce::detail::cuda
