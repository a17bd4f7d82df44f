#include "gpu/nccl_team.h"

#include <utility>

#include "core/runtime/hosts.h"
#include "core/runtime/tally.h"

namespace optireduce::detail::gpu {
namespace {

/// How soon a death in the middle of a call is noticed.
constexpr std::chrono::milliseconds kRollCallPeriod{100};

}  // namespace

NcclTeam::NcclTeam(Channel& channel, NcclReach reach, std::unique_ptr<cuda::Stream> stream,
                   std::unique_ptr<cuda::NcclGroup> group)
    : channel_(channel), reach_(reach), stream_(std::move(stream)), group_(std::move(group)) {}

void NcclTeam::meet(const CallSpec& spec) {
  // A rank with a timeout has not waited for the announcements. Its call is an allreduce.
  const std::uint64_t mine = spec.count << 16 | static_cast<std::uint64_t>(spec.type) << 8 |
                             static_cast<std::uint64_t>(spec.op);
  const auto [highest, not_lowest] = reduce({mine, ~mine}, ReduceOp::kMax);
  if (highest != ~not_lowest) throw Error("ranks disagree on the call within this host");
}

void NcclTeam::run(std::initializer_list<cuda::Collective> calls,
                   std::chrono::milliseconds patience) {
  for (const cuda::Collective& call : calls) {
    if (call.spec.count > 0) group_->start(call, *stream_);
  }
  const auto ended = [&] {
    group_->check();
    return stream_->idle();
  };
  for (std::chrono::milliseconds waited{0}; waited < patience;) {
    const std::uint64_t busy = channel_.poll(ended, kRollCallPeriod) ? 0 : 1;
    if (reduce({busy}, ReduceOp::kMax).front() == 0) return;
    waited += kRollCallPeriod;
  }
  throw overdue("NCCL", patience);
}

NcclTeam::Numbers NcclTeam::reduce(Numbers numbers, ReduceOp op) {
  const PartScope uncounted;
  Communicator& group = channel_.communicator();
  const Reduction reduction{DataType::kUInt64, op};
  const Work work = reach_ == NcclReach::kHost
                        ? Hosts::allreduce_in_host(group, numbers.data(), numbers.size(), reduction)
                        : group.allreduce(numbers.data(), numbers.size(), reduction);
  work.wait();
  return numbers;
}

}  // namespace optireduce::detail::gpu
