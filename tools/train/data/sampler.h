#pragma once

#include <cstdint>

namespace optireduce::train {

/// How far a run has come. It does not depend on the number of ranks.
struct Progress {
  std::int64_t step = 0;    ///< Steps taken.
  std::int64_t epoch = 0;   ///< Epochs finished.
  std::int64_t sample = 0;  ///< Samples of the next epoch that have been used.

  bool operator==(const Progress&) const = default;
};

/// Deals out samples in an order that the seed and the epoch decide. An epoch ends when too few are
/// left for a step, so no step holds a sample twice. Checkpoints depend on that order.
class Sampler {
 public:
  /// `per_step` is at most `samples`.
  Sampler(std::int64_t samples, std::int64_t per_step, std::uint64_t seed)
      : samples_(samples), per_step_(per_step), seed_(seed) {}

  /// The number of the `index`th sample in the step that follows `from`.
  std::int64_t sample(Progress from, std::int64_t index) const;

  Progress after_step(Progress from) const;
  double epochs(const Progress& at) const;

  /// The step that ends a run with these limits, of which 0 is none. With neither, it is one epoch.
  std::int64_t last_step(Progress from, std::int64_t max_steps, std::int64_t num_epochs) const;

 private:
  Progress settled(Progress at) const;

  std::int64_t samples_;
  std::int64_t per_step_;
  std::uint64_t seed_;
};

}  // namespace optireduce::train
