#include <sys/resource.h>

#include <fstream>

#include "tests/core/runtime/loopback.h"
#include "tests/faults/real_job.h"

// Past a limit the library refuses at once and carries on. Each rank runs under caps, so one that
// tried to comply would be stopped.

namespace optireduce::detail {
namespace {

using testing::HasSubstr;

class Limits : public RealJob {
 protected:
  /// From now on this process may take this much more memory, and 20 s of CPU time in all.
  static void cap(rlim_t mib) {
    rlim_t data_pages = 0;
    std::ifstream statm("/proc/self/statm");
    for (int field = 0; field < 6; ++field) statm >> data_pages;
    const rlim_t bytes = data_pages * ::getpagesize() + (mib << 20);
    const rlimit memory{bytes, bytes};
    const rlimit seconds{20, 20};
    ASSERT_EQ(::setrlimit(RLIMIT_DATA, &memory), 0);
    ASSERT_EQ(::setrlimit(RLIMIT_CPU, &seconds), 0);
  }
};

/// Rank 0 of a group that has no other rank to hear from.
class Alone : public Rendezvous {
 public:
  explicit Alone(int size = 1) : size_(size) {}
  int rank() const override { return 0; }
  int size() const override { return size_; }
  std::vector<std::string> exchange(const std::string& mine,
                                    std::chrono::milliseconds /*timeout*/) override {
    return {mine};
  }

 private:
  int size_;
};

TEST_F(Limits, OfRanks) {
  start(1, [&](int) {
    cap(1);
    for (const int size : {4097, INT32_MAX, 0, -1}) {
      Alone rendezvous(size);
      EXPECT_THAT(error_of([&] { const Communicator group(rendezvous, {settings_}); }),
                  HasSubstr("1 to 4096 ranks"));
    }
  });
}

TEST_F(Limits, OfATensor) {
  start(2, [&](int rank) {
    const auto group = join(rank);
    cap(16);
    float value = 1;
    const std::size_t most = (std::size_t{1} << 40) / sizeof(value);
    for (const std::size_t count : {most + 1, SIZE_MAX / 4 + 1, SIZE_MAX}) {
      EXPECT_THAT(error_of([&] { group->allreduce(&value, count); }), HasSubstr("limit of 1 TiB"));
    }
    EXPECT_THAT(
        error_of([&] { group->all_gather(&value, &value, most / 2 + 1, DataType::kFloat32); }),
        HasSubstr("limit of 1 TiB"));
    group->allreduce(&value, 1).wait();
    EXPECT_EQ(value, 2);
  });
}

TEST_F(Limits, OfOpenGroups) {
  start(1, [&](int) {
    cap(256);
    Alone rendezvous;
    std::deque<Communicator> groups;
    const auto open = [&] { groups.emplace_back(rendezvous, Communicator::Options{settings_}); };
    for (int i = 0; i < 16'384; ++i) open();
    EXPECT_THAT(error_of(open), HasSubstr("limit of 16384 open groups"));
    groups.pop_front();
    open();
    groups.back().barrier().wait();
    Process::exit_at_once();
  });
}

TEST_F(Limits, OfPendingCalls) {
  const Cue step;
  start(2, [&](int rank) {
    const auto group = join(rank);
    if (rank == 1) {
      step.await();
      group->barrier().wait();
      return step.await(2);
    }
    cap(1024);
    const Work first = group->barrier();
    for (int i = 1; i < 1 << 20; ++i) group->barrier();
    EXPECT_THAT(error_of([&] { group->barrier(); }), HasSubstr("limit of 1048576 pending calls"));
    step.give();
    first.wait();
    EXPECT_FALSE(group->barrier().done());
    step.give();
    Process::exit_at_once();
  });
}

TEST_F(Limits, AnEngineThatRunsOutOfMemoryFailsEveryRankAndIsReplaced) {
  const Cue step;
  start(2, [&](int rank) {
    auto group = join(rank);
    std::vector<float> data(8 << 20);
    if (rank == 1) cap(16);
    step.meet(2);
    // Rank 1 is late, so its engine tries to keep the results for it.
    if (rank == 1) step.await(3);
    {
      const BoundedScope skip_late_ranks(std::chrono::milliseconds(1));
      EXPECT_THAT(error_of([&] { group->allreduce(data.data(), data.size()).wait(); }),
                  HasSubstr(rank == 1 ? "the engine has stopped: out of memory" : "rank 1 has"));
    }
    step.give();
    data = decltype(data)();
    group.reset();
    join(rank)->barrier().wait();
  });
  finish();
}

}  // namespace
}  // namespace optireduce::detail
