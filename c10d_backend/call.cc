#include "c10d_backend/call.h"

#include <pthread.h>

#include <algorithm>
#include <thread>
#include <utility>

#include <ATen/ThreadLocalState.h>

#include "optireduce/error.h"

namespace optireduce::detail::pytorch {
namespace {

std::atomic<int> callbacks_outstanding = 0;

/// A forked child never runs its parent's callbacks, so it must not wait for them at exit.
[[maybe_unused]] const int kForgetsOnFork =
    pthread_atfork(nullptr, nullptr, [] { callbacks_outstanding = 0; });

/// What a helper thread holds for a call. It counts as outstanding until all of it is released.
struct Callback {
  Callback(std::shared_ptr<Call> owner, std::function<void()> action)
      : call(std::move(owner)), run(std::move(action)) {
    ++callbacks_outstanding;
  }
  Callback(const Callback&) = delete;
  Callback& operator=(const Callback&) = delete;
  ~Callback() {
    run = nullptr;
    call.reset();
    --callbacks_outstanding;
  }

  std::shared_ptr<Call> call;
  std::function<void()> run;
};

}  // namespace

void Call::launch(bool blocking) {
  has_follow_up_ = epilogue_ || profiler_end_ || staging_.needs_write_back();
  delegated_ = has_follow_up_ && !blocking;
  if (delegated_) on_settled([] {});
}

void Call::keep_alive() {
  if (!settled_ && !held_ && (has_follow_up_ || in_flight())) on_settled([] {});
}

bool Call::in_flight() const {
  return !std::ranges::all_of(parts_, &Work::done);
}

/// The parts must be done.
bool Call::fenced() const {
  CallReport unused;
  return fence_ && !fence_->done() && !collect_parts(unused);
}

bool Call::trailing() const {
  const FuturePtr asked = future_or_null();
  if (asked) return !asked->completed();
  return !settled_ && has_follow_up_;
}

bool Call::await(Deadline deadline) {
  const auto ends_in_time = [&](const auto& awaited) {
    return wait_in_slices([&](auto slice) { return awaited.wait_for(slice); }, deadline);
  };
  try {
    const bool ended =
        std::ranges::all_of(parts_, ends_in_time) && (!fenced() || ends_in_time(*fence_));
    abandoned_ = !ended;
    return ended;
  } catch (...) {
    abandon();
    throw;
  }
}

std::exception_ptr Call::settle() {
  Staging spent;  // Released after the lock, since dropping a tensor may wait for Python's GIL.
  const std::lock_guard lock(settling_);
  if (!settled_) {
    conclude();
    // Once the caller goes on it may stop the profiler, which frees the event that this writes to.
    if (profiler_end_) profiler_end_();
    spent = std::exchange(staging_, {});
    settled_ = true;
  }
  return error_;
}

std::exception_ptr Call::finish() {
  std::exception_ptr error = settle();
  // After a fence's deadline, the future waits on for the fallback.
  const bool overdue = fence_ && !fence_->get()->completed();
  if (const FuturePtr asked = future_or_null(); asked && !overdue) asked->wait();
  return error;
}

/// One part's failure does not end the others' use of the buffers, so each is waited for.
std::exception_ptr Call::collect_parts(CallReport& total) const {
  std::exception_ptr first_error;
  for (const Work& part : parts_) {
    try {
      const CallReport report = part.wait();
      total.contributions += report.contributions;
      total.dropped += report.dropped;
      total.ranks_may_differ |= report.ranks_may_differ;
    } catch (...) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  return first_error;
}

void Call::conclude() {
  error_ = collect_parts(report_);
  if (error_) return;
  try {
    if (fence_ && !fence_->get()->completed()) {
      throw Error("barrier timed out: an earlier collective that went to Gloo has not finished");
    }
    if (fence_) fence_->get()->waitAndThrow();
    if (epilogue_ || staging_.needs_write_back()) gpus_.aside([&] { follow_up(); });
  } catch (...) {
    error_ = std::current_exception();
  }
}

void Call::follow_up() const {
  staging_.write_back();
  if (epilogue_) epilogue_();
  gpus_.synchronize();
}

void Call::on_settled(std::function<void()> callback) {
  const auto* const part = std::ranges::find_if_not(parts_, &Work::done);
  if (part == parts_.end() && !fenced()) {
    settle();
    callback();
    return;
  }
  held_ = true;
  auto resume = [held = std::make_shared<Callback>(shared_from_this(), std::move(callback))] {
    held->call->on_settled(std::move(held->run));
  };
  if (part != parts_.end()) return part->on_done(std::move(resume));
  fence_->on_done(std::move(resume));
}

FuturePtr Call::future_or_null() const {
  const std::lock_guard lock(future_mutex_);
  return future_;
}

FuturePtr Call::future(c10::IValue value) {
  {
    const std::lock_guard lock(future_mutex_);
    if (future_) return future_;
    future_ = c10::make_intrusive<c10::ivalue::Future>(value.type(), gpus_.devices());
  }
  // The future's own callbacks expect the asker's grad mode and profiler, as under Gloo.
  on_settled([this, value = std::move(value), state = at::ThreadLocalState()] {
    const at::ThreadLocalStateGuard as_asker(state);
    if (error_) return future_->setError(error_);
    // Completing records events on the current streams, which the future's users then wait for.
    gpus_.aside([&] { future_->markCompleted(value); });
  });
  return future_;
}

void await_callbacks(std::chrono::milliseconds limit) {
  const Deadline deadline = deadline_after(limit);
  while (callbacks_outstanding > 0 && Deadline::clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace optireduce::detail::pytorch
