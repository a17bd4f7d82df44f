#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <pthread.h>

#include <algorithm>
#include <cfenv>
#include <latch>

#include "tests/core/runtime/thread_job.h"

// A caller that blocks drives the engine itself, which must make no difference but to speed.

namespace optireduce {
namespace {

using namespace std::chrono_literals;
using testing::Each;

/// On a network that has lost nothing, the engine stands by after a blocking call.
void lossless(int rank, Communicator::Options& options) {
  options = ThreadJob::options(rank, 0);
}

TEST(Driving, ACallGoesOnHoweverItsCallerWaits) {
  const auto body = [](Communicator& group) {
    for (int i = 0; i < 300; ++i) {
      std::vector<float> data(i % 7 == 0 ? 20'000 : 10, 1);
      const Work work = group.allreduce(data.data(), data.size());
      std::promise<void> called;
      // Mostly blocking, so that the engine has come to count on that.
      switch ((i + group.rank()) % 12 == 0 ? i / 12 % 3 : 3) {
        case 0:
          while (!work.done()) std::this_thread::yield();
          break;
        case 1:
          work.on_done([&] { called.set_value(); });
          called.get_future().wait();
          break;
        case 2:
          if (work.wait_for(1us)) break;
          while (!work.done()) std::this_thread::yield();
          break;
        default:
          work.wait();
      }
      ASSERT_EQ(std::ranges::count(data, 3), data.size());
    }
  };
  EXPECT_THAT(ThreadJob::run(3, lossless, body), Each(""));
}

TEST(Driving, ThreadsThatShareAnEngineServeEachOthersCalls) {
  const auto job = [] {
    return ThreadJob::run(2, lossless, [](Communicator& group) {
      for (int i = 0; i < 500; ++i) {
        auto value = static_cast<float>(i);
        group.allreduce(&value, 1).wait();
        ASSERT_EQ(value, 2 * i);
      }
    });
  };
  auto other = std::async(std::launch::async, job);
  EXPECT_THAT(job(), Each(""));
  EXPECT_THAT(other.get(), Each(""));
}

TEST(Driving, ACancelledWaiterLeavesTheEngineWorking) {
  std::latch cancelled(1);
  const auto body = [&](Communicator& group) {
    const auto wait_for_absent_peer = [](void* communicator) -> void* {
      const Work work = static_cast<Communicator*>(communicator)->barrier();
      pthread_cancel(pthread_self());
      work.wait();
      return nullptr;
    };
    if (group.rank() == 0) {
      pthread_t waiter{};
      void* result = nullptr;
      pthread_create(&waiter, nullptr, wait_for_absent_peer, &group);
      pthread_join(waiter, &result);
      EXPECT_EQ(result, PTHREAD_CANCELED);
      cancelled.count_down();
    } else {
      cancelled.wait();
      group.barrier().wait();
    }
    group.barrier().wait();
  };
  EXPECT_THAT(ThreadJob::run(2, lossless, body), Each(""));
}

TEST(Driving, ACallersRoundingModeIsNeitherUsedNorLost) {
  const auto body = [](Communicator& group) {
    fesetround(FE_UPWARD);
    for (int i = 0; i < 100; ++i) {
      float value = group.rank() == 0 ? 1 : 0x1p-30F;
      group.allreduce(&value, 1).wait();
      ASSERT_EQ(value, 1);
    }
    EXPECT_EQ(fegetround(), FE_UPWARD);
  };
  EXPECT_THAT(ThreadJob::run(2, lossless, body), Each(""));
}

}  // namespace
}  // namespace optireduce
