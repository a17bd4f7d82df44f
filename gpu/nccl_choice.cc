#include "gpu/nccl_choice.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "core/runtime/hosts.h"
#include "optireduce/log.h"

namespace optireduce::detail::gpu {
namespace {

using Reach = NcclReach;
using std::chrono::milliseconds;

Reach reach_of(NcclUse use, const Communicator& group) {
  if (use != NcclUse::kLocal) return use == NcclUse::kAll ? Reach::kGroup : Reach::kNone;
  if (Hosts::two_level(group)) return Reach::kHost;
  return group.size() > 1 && Hosts::layout(group).hosts().size() == 1 ? Reach::kGroup
                                                                      : Reach::kNone;
}

/// The ranks of this one's NCCL communicator.
std::vector<int> members_of(Reach reach, const Communicator& group) {
  if (reach == Reach::kHost) return Hosts::layout(group).neighbours_of(group.rank());
  std::vector<int> all(group.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

void require_same(NcclUse use, Rendezvous& rendezvous, milliseconds timeout) {
  const auto uses = rendezvous.exchange(std::to_string(static_cast<int>(use)), timeout);
  const auto other = std::ranges::find_if(uses, [&](const auto& it) { return it != uses[0]; });
  if (other == uses.end()) return;
  throw Error("ranks 0 and " + std::to_string(other - uses.begin()) +
              " differ in OPTIREDUCE_NCCL, which must be the same on all");
}

/// Runs `step` here. Returns the first rank's failure, which is the same on all, or nothing.
std::string try_together(Rendezvous& rendezvous, milliseconds timeout,
                         const std::function<void()>& step) {
  std::string mine;
  try {
    step();
  } catch (const std::exception& error) {
    mine = "rank " + std::to_string(rendezvous.rank()) + ": " + error.what();
  }
  for (std::string& failure : rendezvous.exchange(mine.substr(0, 1000), timeout)) {
    if (!failure.empty()) return std::move(failure);
  }
  return {};
}

void do_without(NcclUse use, int rank, const std::string& failure) {
  if (use == NcclUse::kAll) throw Error("cannot use NCCL on " + failure);
  if (rank != 0) return;
  log(LogLevel::kWarning,
      "GPU tensors go through host memory even inside a host, which OPTIREDUCE_NCCL=none does "
      "without this warning. NCCL cannot start on " +
          failure);
}

}  // namespace

NcclChoice choose_nccl(Rendezvous& rendezvous, Channel& channel,
                       const Communicator::Options& options, cuda::Device& device,
                       const OnDevice& on_device) {
  const Communicator& group = channel.communicator();
  const milliseconds timeout = options.group_timeout;
  require_same(options.settings.nccl, rendezvous, timeout);
  const Reach reach = reach_of(options.settings.nccl, group);
  if (reach == Reach::kNone) return {};
  const std::vector<int> members = members_of(reach, group);
  const int seat = static_cast<int>(std::ranges::find(members, group.rank()) - members.begin());
  const auto attempt = [&](const std::function<void()>& step) {
    return try_together(rendezvous, timeout, [&] { on_device(step); });
  };

  // Joining blocks until every member has, so none may try unless all can.
  std::string id;
  std::string failure = attempt([&] {
    cuda::nccl_version();
    if (device.make_stream()->handle() == nullptr)
      throw Error("this PyTorch is too old to lend its streams");
    if (seat == 0) id = cuda::make_nccl_id();
  });
  std::unique_ptr<NcclTeam> team;
  if (failure.empty()) {
    id = rendezvous.exchange(id, timeout)[members.front()];
    failure = attempt([&] {
      auto joined = cuda::join_nccl(id, seat, static_cast<int>(members.size()));
      team = std::make_unique<NcclTeam>(channel, reach, device.make_stream(), std::move(joined));
    });
  }
  if (failure.empty()) return {reach, std::move(team)};
  on_device([&] { team.reset(); });
  do_without(options.settings.nccl, group.rank(), failure);
  return {};
}

const char* describe_route(NcclReach reach) {
  if (reach == Reach::kNone) return "staged through host memory";
  return reach == Reach::kHost ? "staged between hosts, with NCCL inside them" : "by NCCL alone";
}

}  // namespace optireduce::detail::gpu
