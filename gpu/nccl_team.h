#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>

#include "cuda/nccl_group.h"
#include "gpu/channel.h"

namespace optireduce::detail::gpu {

/// Which ranks NCCL joins. It is the same on all ranks of a group.
enum class NcclReach : std::uint8_t { kNone, kHost, kGroup };

/// What the other ranks throw when NCCL fails on one.
struct NcclFailedElsewhere : Error {
  using Error::Error;
};

/// The ranks of one NCCL communicator. NCCL checks nothing, and its kernels spin for ever on a rank
/// that is dead, so the ranks keep in touch over the channel before and during each call.
class NcclTeam {
 public:
  using Numbers = std::array<std::uint64_t, 2>;

  NcclTeam(Channel& channel, NcclReach reach, std::unique_ptr<cuda::NcclGroup> group);

  // No chunk may be pending on the channel during any of these.

  void join(const std::string& id, int rank, int size, std::chrono::milliseconds patience);

  /// Returns once all are ready for the same call.
  void meet(const CallSpec& spec);

  /// Returns once the calls have ended on every rank. Only then may one of them leave, because
  /// NCCL goes on sending after the sender's kernel has ended.
  void run(std::initializer_list<cuda::Collective> calls, std::chrono::milliseconds patience);

  Numbers reduce(Numbers numbers, ReduceOp op);

 private:
  void advance(const std::function<bool()>& step, std::chrono::milliseconds patience);

  Channel& channel_;
  NcclReach reach_;
  std::unique_ptr<cuda::NcclGroup> group_;
};

}  // namespace optireduce::detail::gpu
