#pragma once

#include <functional>
#include <optional>

#include "tools/train/settings/flags.h"

namespace optireduce::train {

/// This process's place in its job.
struct Seat {
  int rank = 0;
  int ranks = 1;
  int local_rank = 0;
  int local_ranks = 1;

  /// From torchrun's variables. Without them, this process is the whole job.
  static Seat from_environment();
};

/// How many ranks the flags put on this host. Throws an Error if they contradict each other.
int ranks_asked_for(const Flags& flags);

/// The GPU that this rank must use, or nothing for the CPU. It may not exist, if one was demanded.
/// `count_gpus` is called only if the CPU was not.
std::optional<int> choose_gpu(const Flags& flags, std::optional<Target> configured,
                              const Seat& seat, const std::function<int()>& count_gpus);

}  // namespace optireduce::train
