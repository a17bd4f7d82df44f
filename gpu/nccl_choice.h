#pragma once

#include <functional>
#include <memory>

#include "gpu/nccl_team.h"

namespace optireduce::detail::gpu {

struct NcclChoice {
  NcclReach reach = NcclReach::kNone;
  std::unique_ptr<NcclTeam> team;  ///< Null without a reach.
};

/// Runs a function on a thread that is bound to the GPU, and throws what it throws.
using OnDevice = std::function<void(const std::function<void()>&)>;

/// Has all ranks join NCCL as OPTIREDUCE_NCCL asks, or none of them. If one cannot, they warn or
/// throw with its reason.
NcclChoice choose_nccl(Channel& channel, const Communicator::Options& options, int gpu,
                       const OnDevice& on_device);

/// How calls travel, such as "by NCCL alone".
const char* describe_route(NcclReach reach);

}  // namespace optireduce::detail::gpu
