// One rank of a job on an emulated NIC: emulated_rank [GROUPS]

#include <future>
#include <iostream>
#include <memory>
#include <string>

#include "optireduce/communicator.h"
#include "optireduce/stats.h"
#include "tests/dpdk/rank_testing.h"

int main(int argc, char** argv) try {
  using namespace optireduce;
  const auto connect = [] {
    return std::make_unique<Communicator>(*rendezvous_from_environment());
  };
  for (int groups = argc > 1 ? std::stoi(argv[1]) : 1; groups > 0; --groups) {
    // A program need not close a group on the thread that made it.
    const auto group = std::async(std::launch::async, connect).get();
    if (!detail::dpdk::sums_are_right(*group)) throw Error("a sum is wrong");
    std::cout << "right sums on " << stats().transport << ", " << stats().packets_malformed
              << " malformed, " << stats().packets_repaired << " repaired" << std::endl;
    detail::dpdk::fork_idle_child();
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
