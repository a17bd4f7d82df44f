#pragma once

#include <torch/optim/adamw.h>

namespace optireduce::train {

/// AdamW in one pass over memory, which is Python's `fused=True`. libtorch's own takes eight.
class FusedAdamW final : public torch::optim::AdamW {
 public:
  using AdamW::AdamW;

  torch::Tensor step(LossClosure closure) override;

 private:
  void step_group(torch::optim::OptimizerParamGroup& group);
  torch::optim::AdamWParamState& state_of(const torch::Tensor& weight);
};

}  // namespace optireduce::train
