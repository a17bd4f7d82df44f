#include "c10d_backend/membership.h"

#include <unistd.h>

namespace optireduce::detail::pytorch {
namespace {

/// How long a process that is on its way out waits for a call that nobody waited for.
constexpr std::chrono::seconds kExitPatience{5};

/// Appends, first dropping dead entries if the list would have to grow. Amortized constant time.
template <class T>
void append_weak(std::vector<std::weak_ptr<T>>& list, const std::shared_ptr<T>& item) {
  if (list.size() == list.capacity()) {
    std::erase_if(list, [](const std::weak_ptr<T>& entry) { return entry.expired(); });
    list.reserve(2 * list.size());
  }
  list.push_back(item);
}

struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<Membership>> memberships;
  pid_t process = 0;  ///< The last one to join a group.
} registry;

/// The groups that are alive. A forked child that has joined none of its own has none.
std::vector<std::shared_ptr<Membership>> live_memberships() {
  std::vector<std::shared_ptr<Membership>> live;
  const std::lock_guard lock(registry.mutex);
  if (registry.process != getpid()) return live;
  for (const auto& entry : registry.memberships) {
    if (auto membership = entry.lock()) live.push_back(std::move(membership));
  }
  return live;
}

}  // namespace

std::shared_ptr<Membership> Membership::join(Rendezvous& rendezvous,
                                             const Communicator::Options& options) {
  auto joined = std::make_shared<Membership>(rendezvous, options);
  const std::lock_guard lock(registry.mutex);
  append_weak(registry.memberships, joined);
  registry.process = getpid();
  return joined;
}

void Membership::leave_all() {
  for (const auto& membership : live_memberships()) membership->leave(kExitPatience);
  await_callbacks(kExitPatience);
}

void Membership::abandon_all() {
  for (const auto& membership : live_memberships()) {
    for (const auto& entry : membership->calls()) {
      if (const auto call = entry.lock()) call->abandon();
    }
  }
}

Membership::Membership(Rendezvous& rendezvous, const Communicator::Options& options)
    : communicator_(rendezvous, options), process_(getpid()) {}

Membership::~Membership() {
  try {
    leave(kExitPatience);
  } catch (...) {
    // An interrupt: the group is aborted, and a destructor has nobody to tell.
  }
  // A forked child has neither its threads nor its GPU.
  if (process_ != getpid()) std::ignore = gpu_side_.release();
}

GpuSide* Membership::gpu_side() const {
  const std::lock_guard lock(mutex_);
  return gpu_side_.get();
}

void Membership::join_gpu_side(Rendezvous& rendezvous, const Communicator::Options& options,
                               c10::Device home) {
  auto joined = std::make_unique<GpuSide>(communicator_, rendezvous, options, home);
  const std::lock_guard lock(mutex_);
  gpu_side_ = std::move(joined);
}

void Membership::record(const std::shared_ptr<Call>& call) {
  const std::lock_guard lock(mutex_);
  append_weak(calls_, call);
}

std::vector<std::weak_ptr<Call>> Membership::calls() const {
  const std::lock_guard lock(mutex_);
  return calls_;
}

void Membership::leave(std::chrono::milliseconds patience) {
  if (process_ != getpid()) return;  // In a forked child, the parent's calls never finish.
  try {
    if (!drain(patience)) return abort();
  } catch (...) {
    abort();
    throw;
  }
  if (GpuSide* const gpu = gpu_side()) gpu->group.close();
  communicator_.close();
}

void Membership::abort() {
  communicator_.abort();
  if (process_ != getpid()) return;
  if (GpuSide* const gpu = gpu_side()) gpu->group.abort();
}

bool Membership::drain(std::chrono::milliseconds patience) const {
  for (const auto& entry : calls()) {
    const auto call = entry.lock();
    if (!call) continue;
    if (call->pending() && (call->abandoned() || !call->await(deadline_after(patience)))) {
      return false;
    }
    call->settle();
  }
  const GpuSide* const gpu = gpu_side();
  const std::optional<Work> last = gpu != nullptr ? gpu->group.last_announcement() : std::nullopt;
  return !last || wait_in_slices([&](auto slice) { return last->wait_for(slice); },
                                 deadline_after(patience));
}

}  // namespace optireduce::detail::pytorch
