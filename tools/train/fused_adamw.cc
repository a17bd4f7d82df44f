#include "tools/train/fused_adamw.h"

#include <memory>
#include <utility>
#include <vector>

#include <torch/utils.h>

namespace optireduce::train {

torch::Tensor FusedAdamW::step(LossClosure closure) {
  torch::Tensor loss = closure ? closure() : torch::Tensor();
  const torch::NoGradGuard no_grad;
  for (torch::optim::OptimizerParamGroup& group : param_groups_) step_group(group);
  return loss;
}

void FusedAdamW::step_group(torch::optim::OptimizerParamGroup& group) {
  std::vector<torch::Tensor> weights, gradients, means, squares;
  std::vector<float> steps;
  for (const torch::Tensor& weight : group.params()) {
    if (!weight.grad().defined()) continue;
    torch::optim::AdamWParamState& state = state_of(weight);
    steps.push_back(++state.step());
    weights.push_back(weight);
    gradients.push_back(weight.grad());
    means.push_back(state.exp_avg());
    squares.push_back(state.exp_avg_sq());
  }
  if (weights.empty()) return;
  const auto& options = static_cast<const torch::optim::AdamWOptions&>(group.options());
  const auto [beta1, beta2] = options.betas();
  at::_fused_adamw_(weights, gradients, means, squares, /*max_exp_avg_sqs=*/{},
                    at::tensor(steps).to(weights.front().device()).unbind(), options.lr(), beta1,
                    beta2, options.weight_decay(), options.eps(), options.amsgrad(),
                    /*maximize=*/false);
}

torch::optim::AdamWParamState& FusedAdamW::state_of(const torch::Tensor& weight) {
  auto& state = state_[weight.unsafeGetTensorImpl()];
  if (!state) {
    auto fresh = std::make_unique<torch::optim::AdamWParamState>();
    fresh->exp_avg(torch::zeros_like(weight)).exp_avg_sq(torch::zeros_like(weight));
    state = std::move(fresh);
  }
  return static_cast<torch::optim::AdamWParamState&>(*state);
}

}  // namespace optireduce::train
