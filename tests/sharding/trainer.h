#pragma once

#include <memory>
#include <optional>

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include "tests/sharding/harness.h"

// A small model with every awkward kind of parameter, and a loop that trains it in any way.

namespace optireduce::sharding {

inline constexpr std::int64_t kVocabulary = 11;
inline constexpr std::int64_t kBatch = 24;

enum class Recompute : std::uint8_t { kNever, kInsideUnits, kAroundUnits };

/// With neither `fsdp` nor `zero`, one process trains the plain model.
struct Way {
  std::string name;
  std::optional<FsdpOptions> fsdp;
  std::optional<ZeroOptions> zero;
  Recompute recompute = Recompute::kNever;
  int micro_batches = 1;
  bool sync_each = true;
  std::int64_t width = 13;
  torch::Device device = torch::kCPU;
};

/// Each strategy. On 4 ranks the hybrid is a 2 x 2 grid.
inline std::vector<Way> strategies(int ranks) {
  return {{"FullShard", FsdpOptions{}},
          {"ShardGradOp", FsdpOptions{.strategy = Strategy::kShardGradOp}},
          {"NoShard", FsdpOptions{.strategy = Strategy::kNoShard}},
          {"HybridShard",
           FsdpOptions{.strategy = Strategy::kHybridShard, .shard_ranks = ranks == 4 ? 2 : ranks}},
          {"Zero", {}, ZeroOptions{.bucket_elements = 300}},
          {"Zero, unpartitioned", {}, ZeroOptions{.partition_optimizer_states = false}}};
}

struct Embed : torch::nn::Module {
  explicit Embed(const torch::Tensor& shared)
      : table(register_parameter("table", shared)),
        rare(register_parameter("rare", noise({shared.size(1)}, 1))) {}

  /// Only the first sample has token 0, so only rank 0 uses `rare`.
  torch::Tensor forward(const torch::Tensor& tokens) {
    const torch::Tensor x = torch::embedding(table, tokens);
    const torch::Tensor is_rare = tokens.eq(0).unsqueeze(-1);
    return is_rare.any().item<bool>() ? x + rare * is_rare : x;
  }

  torch::Tensor table;
  torch::Tensor rare;
};

struct Block : torch::nn::Module {
  Block(std::int64_t width, double seed, bool recomputes)
      : up(register_parameter("up", noise({width + 4, width}, seed) / width)),
        down(register_parameter("down", noise({width, width + 4}, seed + 1) / width)),
        frozen(register_parameter("frozen", noise({width}, seed + 2), false)),
        gain(register_parameter("gain", torch::scalar_tensor(0.5))),
        shift(register_buffer("shift", noise({width}, seed + 3))),
        recompute(recomputes) {
    register_parameter("unused", noise({5}, seed + 4));
  }

  torch::Tensor forward(const torch::Tensor& x) {
    const auto branch = [this](const torch::Tensor& h) {
      return torch::linear(torch::linear(h + shift, up).tanh(), down, frozen) * gain;
    };
    return x + (recompute ? ActivationCheckpointer()(branch, x) : branch(x));
  }

  torch::Tensor up, down, frozen, gain, shift;
  bool recompute;
};

struct Head : torch::nn::Module {
  explicit Head(const torch::Tensor& shared) : table(register_parameter("table", shared)) {}
  torch::Tensor forward(const torch::Tensor& x) { return torch::linear(x, table); }
  torch::Tensor table;
};

struct Net : torch::nn::Module {
  Net(const Group& group, const Way& way) : around(way.recompute == Recompute::kAroundUnits) {
    const auto unit = [&](const std::string& name, auto inner) {
      inner->to(way.device);
      torch::nn::AnyModule any = way.fsdp
                                     ? torch::nn::AnyModule(Fsdp(inner, group, *way.fsdp).ptr())
                                     : torch::nn::AnyModule(inner);
      register_module(name, any.ptr());
      return any;
    };
    const torch::Tensor table = noise({kVocabulary, way.width}, 0).clone().to(way.device);
    const bool inside = way.recompute == Recompute::kInsideUnits;
    embed = unit("embed", std::make_shared<Embed>(table));
    first = unit("first", std::make_shared<Block>(way.width, 10, inside));
    twice = unit("twice", std::make_shared<Block>(way.width, 20, inside));
    head = unit("head", std::make_shared<Head>(table));
    scale = register_parameter("scale", torch::full({way.width}, 1.0 / way.width, way.device));
  }

  torch::Tensor forward(const torch::Tensor& tokens) {
    torch::Tensor x = embed.forward(tokens);
    for (torch::nn::AnyModule* block : {&twice, &first, &twice}) {
      const auto run = [block](const torch::Tensor& h) { return block->forward(h); };
      x = around ? ActivationCheckpointer()(run, x) : run(x);
    }
    return head.forward(x * scale);
  }

  torch::nn::AnyModule embed, first, twice, head;
  torch::Tensor scale;
  bool around;
};

using MakeOptimizer =
    std::function<std::unique_ptr<torch::optim::Optimizer>(const std::vector<torch::Tensor>&)>;

inline std::unique_ptr<torch::optim::Optimizer> adamw(
    const std::vector<torch::Tensor>& parameters) {
  return make_optimizer({.lr = 0.01, .eps = 1e-4, .weight_decay = 0.1}, parameters);
}

class Trainer {
 public:
  Trainer(Group group, Way way, const MakeOptimizer& make = adamw)
      : group_(std::move(group)), way_(std::move(way)), net(std::make_shared<Net>(group_, way_)) {
    if (way_.fsdp) fsdp = Fsdp(net, group_, *way_.fsdp);
    std::vector<torch::Tensor> parameters = model().parameters();
    if (!way_.fsdp && !way_.zero) parameters.pop_back();  // The tied table, again.
    optimizer = make(parameters);
    if (way_.zero)
      optimizer = std::make_unique<ZeroOptimizer>(std::move(optimizer), group_, *way_.zero);
  }

  torch::nn::Module& model() {
    return fsdp.is_empty() ? static_cast<torch::nn::Module&>(*net) : *fsdp;
  }
  ZeroOptimizer* zero() const { return dynamic_cast<ZeroOptimizer*>(optimizer.get()); }
  Training training() { return {model(), optimizer.get(), scaler ? &*scaler : nullptr}; }
  torch::Tensor forward(const torch::Tensor& tokens) {
    return fsdp.is_empty() ? net->forward(tokens) : fsdp(tokens);
  }

  /// Returns the mean loss over the joined batch.
  double backward(int step) {
    const torch::Tensor all =
        noise({kBatch, 3}, step).mul(1e3).abs().to(torch::kLong) % (kVocabulary - 1) + 1;
    all[0][0] = 0;
    double sum = 0;
    int left = way_.micro_batches;
    for (const torch::Tensor& tokens :
         all.to(way_.device).chunk(group_.size())[group_.rank()].chunk(left)) {
      const bool sync = --left == 0 || way_.sync_each;
      if (!fsdp.is_empty()) fsdp->set_gradient_sync(sync);
      if (zero()) zero()->set_gradient_sync(sync);
      const torch::Tensor logits = forward(tokens).flatten(0, 1).to(torch::kFloat);
      const torch::Tensor loss =
          torch::cross_entropy_loss(logits, (tokens.flatten() + 1) % kVocabulary) /
          way_.micro_batches;
      (scaler ? scaler->scale(loss) : loss).backward();
      sum += group_.mean(loss).item<double>();
    }
    return sum;
  }

  /// Returns each step's loss and gradient norm.
  torch::Tensor train(int first_step, int steps) {
    torch::Tensor history = torch::zeros({steps, 2}, torch::kDouble);
    for (int i = 0; i < steps; ++i) {
      optimizer->zero_grad();
      history[i][0] = backward(first_step + i);
      if (scaler && !scaler->unscale(*optimizer)) continue;
      history[i][1] = clip(0.3);
      optimizer->step();
    }
    return history;
  }

 private:
  double clip(double max_norm) {
    if (zero()) return zero()->clip_grad_norm(max_norm);
    if (!fsdp.is_empty()) return fsdp->clip_grad_norm(max_norm);
    return torch::nn::utils::clip_grad_norm_(optimizer->param_groups()[0].params(), max_norm);
  }

  Group group_;
  Way way_;

 public:
  std::shared_ptr<Net> net;
  Fsdp<Net> fsdp = nullptr;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  std::optional<LossScaler> scaler;
};

/// What training came to.
inline StateDict outcome(Trainer& trainer, int first_step, int steps) {
  const torch::Tensor history = trainer.train(first_step, steps);
  StateDict state = full_state_dict(trainer.model());
  state["losses and norms"] = history;
  return state;
}

inline StateDict one_process(int steps, const MakeOptimizer& make = adamw) {
  StateDict result;
  on_ranks(1, [&](const Group& alone) {
    Trainer plain(alone, {}, make);
    result = outcome(plain, 0, steps);
  });
  return result;
}

}  // namespace optireduce::sharding
