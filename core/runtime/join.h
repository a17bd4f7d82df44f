#pragma once

#include <memory>

#include "core/runtime/engine.h"
#include "optireduce/communicator.h"

namespace optireduce::detail {

struct Membership {
  std::shared_ptr<Engine> engine;
  GroupId group = 0;
  HostLayout layout;
};

/// Forms a group. If any rank cannot, every rank throws an Error with that rank's reason.
Membership join_group(Rendezvous& rendezvous, const Communicator::Options& options);

}  // namespace optireduce::detail
