#include "tools/train/settings/placement.h"

#include <cstdlib>

#include "config/text.h"
#include "optireduce/error.h"
#include "tools/train/output/log.h"
#include "tools/train/settings/spelling.h"

namespace optireduce::train {
namespace {

int launcher_variable(const char* name, int least, int otherwise) {
  const char* const text = std::getenv(name);
  if (text == nullptr || *text == '\0') return otherwise;
  const int number = detail::parse_number<int>(detail::trim(text)).value_or(-1);
  if (number >= least) return number;
  throw Error(
      joined(name, "=", detail::quote(text), " must be a whole number of at least ", least));
}

bool demands_gpu(const Flags& flags) {
  return !flags.gpus.empty() || flags.sync_backend == SyncBackend::kNccl;
}

}  // namespace

Seat Seat::from_environment() {
  return {.rank = launcher_variable("RANK", 0, 0),
          .ranks = launcher_variable("WORLD_SIZE", 1, 1),
          .local_rank = launcher_variable("LOCAL_RANK", 0, 0),
          .local_ranks = launcher_variable("LOCAL_WORLD_SIZE", 1, 1)};
}

int ranks_asked_for(const Flags& flags) {
  if (flags.target_device == Target::kCpu && demands_gpu(flags)) {
    throw Error(joined(flags.gpus.empty() ? "--sync-backend nccl" : "--gpus",
                       " needs GPUs, but --target-device is cpu"));
  }
  if (flags.gpus.empty()) return static_cast<int>(flags.ranks.value_or(1));
  if (flags.ranks && flags.ranks != std::ssize(flags.gpus)) {
    throw Error("--gpus starts one rank on each GPU, which is not what --ranks says");
  }
  return static_cast<int>(flags.gpus.size());
}

std::optional<int> choose_gpu(const Flags& flags, std::optional<Target> configured,
                              const Seat& seat, const std::function<int()>& count_gpus) {
  std::optional<Target> target = flags.target_device ? flags.target_device : configured;
  if (demands_gpu(flags)) target = Target::kGpu;
  if (target == Target::kCpu) return std::nullopt;
  if (!flags.gpus.empty()) {
    if (std::ssize(flags.gpus) == seat.local_ranks) return flags.gpus.at(seat.local_rank);
    throw Error(joined("--gpus lists ", flags.gpus.size(), ", but this host runs ",
                       seat.local_ranks, " of the job's ranks"));
  }
  const int gpus = count_gpus();
  if (gpus == 0) return target ? std::optional(0) : std::nullopt;
  if (gpus < seat.local_ranks) {
    const std::string shortage =
        joined(seat.local_ranks, " ranks share this host's ", gpus, " GPU", gpus == 1 ? "" : "s");
    if (flags.sync_backend == SyncBackend::kNccl) throw Error(shortage + ", which NCCL refuses");
    warn(shortage);
  }
  return seat.local_rank % gpus;
}

}  // namespace optireduce::train
