#include "gpu/announcement.h"

#include <algorithm>

namespace optireduce::detail::gpu {

std::shared_ptr<Announcement> Announcement::post(Communicator& group, const CallSpec& spec,
                                                 bool hasty) {
  auto announcement = std::make_shared<Announcement>(group, spec, hasty);
  announcement->work().on_done([announcement] {});
  return announcement;
}

Announcement::Announcement(Communicator& group, const CallSpec& spec, bool hasty)
    : entries_(group.size(), {spec.count, spec.root, spec.kind, spec.type, spec.op, hasty}),
      work_(start(group)) {}

Work Announcement::start(Communicator& group) {
  const PartScope uncounted(outcome_);
  // The group's own barrier covers the calls on the CPU.
  if (entries_.front().kind == CallKind::kBarrier) return group.barrier();
  return group.all_gather(&entries_[group.rank()], entries_.data(), sizeof(Entry),
                          DataType::kUInt8);
}

std::string Announcement::objection() const {
  try {
    work_.wait();
  } catch (const Error& error) {
    return std::string("before it reached the GPUs, the ") + error.what();
  }
  const CallSpec first = entries_.front().spec();
  const auto other = std::ranges::find_if(entries_, [&](auto& it) { return it.spec() != first; });
  if (other == entries_.end()) return {};
  const int ranks = static_cast<int>(entries_.size());
  const auto describe = [&](const CallSpec& spec) {
    return spec.problem(ranks).empty() ? spec.describe() : "a call that is not on a GPU";
  };
  return "ranks disagree: rank 0 made " + describe(first) + ", and rank " +
         std::to_string(other - entries_.begin()) + " made " + describe(other->spec());
}

bool Announcement::stops_all_alike() const {
  work_.wait_for(std::chrono::nanoseconds::max());
  // A rank that was too late for this one may still find the announcements complete.
  const Events::Finished outcome = outcome_->total();
  return (outcome.error.empty() || outcome.disputed) &&
         std::ranges::none_of(entries_, &Entry::hasty);
}

}  // namespace optireduce::detail::gpu
