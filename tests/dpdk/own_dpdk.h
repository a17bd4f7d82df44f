#pragma once

#include <gtest/gtest.h>
#include <rte_eal.h>

#include <string>
#include <vector>

namespace optireduce::detail::dpdk {

/// As another library in the process would, with this much memory.
inline void start_own_dpdk(int mib) {
  std::vector<std::string> words{
      "test", "--no-huge",         "--no-shconf",    "--no-pci",
      "-m",   std::to_string(mib), "--no-telemetry", "--log-level=error"};
  std::vector<char*> argv;
  argv.reserve(words.size());
  for (std::string& word : words) argv.emplace_back(word.data());
  ASSERT_GE(rte_eal_init(static_cast<int>(argv.size()), argv.data()), 0);
}

}  // namespace optireduce::detail::dpdk
