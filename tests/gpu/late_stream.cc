#include "tests/gpu/late_stream.h"

#include <chrono>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

namespace optireduce::fake {
namespace {

/// One for all streams, because a step may wait for another stream.
std::recursive_mutex mutex;

}  // namespace

void LateStream::queue(Step step) {
  const std::lock_guard lock(mutex);
  steps_.push_back(std::move(step));
}

void LateStream::copy(void* to, const void* from, std::size_t bytes) {
  queue([=] {
    std::memmove(to, from, bytes);
    return true;
  });
}

std::uint64_t LateStream::mark() const {
  const std::lock_guard lock(mutex);
  return done_ + steps_.size();
}

bool LateStream::passed(std::uint64_t mark) {
  const std::lock_guard lock(mutex);
  if (done_ >= mark) return true;
  if (steps_.front()()) {
    steps_.pop_front();
    ++done_;
  }
  return false;
}

void LateStream::finish(std::uint64_t mark) {
  for (int steps = 0; !passed(mark); ++steps) {
    if (steps > 1000) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

int& current_gpu() {
  thread_local int gpu = -1;
  return gpu;
}

}  // namespace optireduce::fake
