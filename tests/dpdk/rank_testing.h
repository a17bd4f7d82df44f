#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstddef>
#include <stdexcept>
#include <vector>

#include "optireduce/communicator.h"

namespace optireduce::detail::dpdk {

/// Reduces small whole numbers, whose sum is exact, in a tiny, a small and a large call.
inline bool sums_are_right(Communicator& group) {
  const auto input = [](std::size_t index, int rank) {
    return static_cast<float>((index * (rank + 3)) % 1021);
  };
  bool right = true;
  for (const std::size_t count : {1, 1000, 500'003}) {
    std::vector<float> data(count);
    std::vector<float> expected(count);
    for (std::size_t i = 0; i < count; ++i) {
      data[i] = input(i, group.rank());
      for (int rank = 0; rank < group.size(); ++rank) expected[i] += input(i, rank);
    }
    group.allreduce(data.data(), count).wait();
    right &= data == expected;
  }
  return right;
}

/// Like a data loader's worker. It has finished starting when this returns, and ends with us.
inline void fork_idle_child() {
  const pid_t child = ::fork();
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::raise(SIGSTOP);
    ::_exit(0);
  }
  if (::waitpid(child, nullptr, WUNTRACED) != child) throw std::runtime_error("cannot fork");
}

}  // namespace optireduce::detail::dpdk
