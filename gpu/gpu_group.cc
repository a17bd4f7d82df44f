#include "gpu/gpu_group.h"

#include <utility>

#include "core/runtime/delivery_choice.h"
#include "gpu/runner.h"
#include "optireduce/log.h"

namespace optireduce::detail::gpu {
namespace {

/// Chunks that were sent before a disagreement came to light have met the wrong partners.
void fail_on_objection(const std::shared_ptr<Announcement>& announcement,
                       const std::weak_ptr<Channel>& channel) {
  announcement->work().on_done([announcement, channel] {
    const std::string objection = announcement->objection();
    if (objection.empty()) return;
    if (const auto alive = channel.lock()) alive->fail(objection);
  });
}

}  // namespace

GpuGroup::GpuGroup(Communicator& group, Rendezvous& rendezvous,
                   const Communicator::Options& options, std::shared_ptr<cuda::Device> device,
                   const PoolSize& pool)
    : group_(group),
      settings_(options.settings),
      device_(std::move(device)),
      channel_(std::make_shared<Channel>(rendezvous, options)) {
  const auto on_device = [&](const std::function<void()>& step) {
    jobs_.run([&] {
      device_->bind();
      step();
    });
  };
  NcclChoice nccl = choose_nccl(*channel_, options, device_->index(), on_device);
  nccl_reach_ = nccl.reach;
  on_device(
      [&] { runner_ = std::make_unique<Runner>(*device_, *channel_, pool, std::move(nccl.team)); });
  if (group.rank() == 0) {
    log(LogLevel::kInfo, "a group of " + std::to_string(group.size()) + " carries GPU tensors " +
                             describe_route(nccl_reach_));
  }
}

GpuGroup::~GpuGroup() {
  close();
}

Work GpuGroup::post(const Collective& call, std::function<bool()> ready,
                    std::chrono::milliseconds patience) {
  const CallSpec& spec = call.spec;
  if (const std::string problem = spec.problem(group_.size()); !problem.empty()) {
    throw Error(problem);
  }
  const DeliveryChoice scope = current_delivery();
  const Delivery delivery =
      spec.reduces() ? choose_delivery(settings_, scope, call.gradient) : Delivery{};
  const Route route = route_of(spec, nccl_reach_);
  const bool hasty = delivery.timed() && route != Route::kNccl;
  const auto completion = std::make_shared<Completion>(
      Completion::Terms{.spec = spec,
                        .refuses_cuts = scope.kind == DeliveryChoice::Kind::kExact,
                        .strict = delivery.mode == Mode::kStrict ? strict_guard_ : nullptr});

  // Held throughout, so that two threads' calls run in the order of their announcements.
  const std::lock_guard lock(mutex_);
  if (closed_) throw Error(spec.describe() + " failed: the group is closed");
  if (delivery.timed() && !hasty) warn_of_idle_timeout();
  const auto announcement = Announcement::post(group_, spec, hasty);
  last_announcement_ = announcement->work();
  if (hasty) fail_on_objection(announcement, channel_);
  jobs_.push([this, job = Job{call, route, scope, hasty ? delivery.timeout : Duration(0), patience,
                              std::move(ready), announcement, completion}] { runner_->run(job); });
  return Work(completion);
}

std::optional<Work> GpuGroup::last_announcement() const {
  const std::lock_guard lock(mutex_);
  return last_announcement_;
}

void GpuGroup::warn_of_idle_timeout() {
  if (std::exchange(warned_, true)) return;
  log(LogLevel::kWarning,
      "NCCL carries this group's GPU tensors, and waits for every rank whatever the timeout. To "
      "skip late ranks, set OPTIREDUCE_NCCL=none");
}

void GpuGroup::close() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  jobs_.run([&] { runner_.reset(); });
  channel_->communicator().close();
}

void GpuGroup::abort() {
  channel_->fail("the group was aborted");
  close();
}

}  // namespace optireduce::detail::gpu
