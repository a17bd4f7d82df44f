// The training loop. learner.cc shards the model, and llama.cc is the model.

#include <cmath>
#include <csignal>
#include <limits>
#include <vector>

#include "optireduce/stats.h"
#include "tools/train/data/batches.h"
#include "tools/train/device.h"
#include "tools/train/learner.h"
#include "tools/train/llama.h"
#include "tools/train/output/log.h"
#include "tools/train/output/reporter.h"
#include "tools/train/run.h"
#include "tools/train/saving/checkpoints.h"
#include "tools/train/stopping.h"

namespace optireduce::train {
namespace {

/// Runs forward and backward on each of a step's batches. Returns this rank's mean loss.
double accumulate_gradients(const Run& run, Learner& learner, std::vector<std::int64_t> tokens) {
  const std::int64_t passes = run.plan.trainer.gradient_accumulation;
  const std::int64_t length = run.plan.model.max_seq_len;
  const torch::Tensor batches =
      torch::from_blob(tokens.data(), {passes, run.plan.trainer.batch_size, length + 1},
                       torch::kLong)
          .to(run.device);

  torch::Tensor total = torch::zeros({}, run.device);
  for (std::int64_t pass = 0; pass < passes; ++pass) {
    const torch::Tensor inputs = batches[pass].narrow(1, 0, length);
    const torch::Tensor targets = batches[pass].narrow(1, 1, length);
    learner.announce_pass(/*last=*/pass + 1 == passes);
    const torch::Tensor loss = next_token_loss(learner.forward(inputs), targets) / passes;
    (learner.scaler ? learner.scaler->scale(loss) : loss).backward();
    total += loss.detach();
  }
  return total.item<double>();
}

/// Returns the norm of the gradients. If it is not finite, every rank leaves its weights alone.
double update_weights(Learner& learner, double learning_rate) {
  torch::optim::Optimizer& optimizer = *learner.optimizer;
  if (learner.scaler && !learner.scaler->unscale(optimizer)) {
    debug(c10::str("f16 overflowed, and the loss scale is ", learner.scaler->current_scale()));
    return std::numeric_limits<double>::infinity();
  }
  const double norm = learner.clip_gradients();
  optimizer.param_groups().front().options().set_lr(learning_rate);
  if (std::isfinite(norm)) optimizer.step();
  optimizer.zero_grad();
  return norm;
}

struct Agreed {
  double loss, dropped;
  bool stop;
};

/// A signal may reach the ranks at different steps, or only one of them, so it rides with the loss.
Agreed agree(const sharding::Group& group, double own_loss) {
  const std::vector<double> own{own_loss, stats().dropped_fraction, stop_signal() != 0 ? 1.0 : 0.0};
  const torch::Tensor all = group.mean(torch::tensor(own, torch::kDouble));
  const auto mean = all.accessor<double, 1>();
  return {.loss = mean[0], .dropped = mean[1], .stop = mean[2] > 0};
}

}  // namespace

int train(const Run& run) {
  const auto& [flags, plan, device, group, data] = run;
  Learner learner = make_learner(plan, group, device);
  Checkpoints checkpoints(run, learner);
  Progress at = checkpoints.resume();

  const Sampler sampler = make_sampler(*data, plan);
  const std::int64_t last_step =
      sampler.last_step(at, plan.trainer.max_steps, plan.trainer.num_epochs);
  announce_steps(plan, at.step, last_step);
  Batches batches(*data, plan, group.rank(), at, flags.prefetch.value_or(0));
  Reporter reporter(group.rank() == 0 ? choose_display(flags.headless) : Display::kNothing, plan,
                    last_step, [&run] { return memory_in_use(run.device); });
  catch_stop_signals();

  while (at.step < last_step) {
    at = sampler.after_step(at);
    const double learning_rate = plan.learning_rate(at.step, last_step);
    const double own_loss = accumulate_gradients(run, learner, batches.next());
    const double grad_norm = update_weights(learner, learning_rate);

    const auto [loss, dropped, stop] = agree(group, own_loss);
    const bool ends = stop || at.step == last_step;
    reporter.report({at.step, loss, grad_norm, learning_rate, sampler.epochs(at), dropped}, ends);
    // A run that has diverged must not push out the checkpoints from before it did.
    const bool healthy = std::isfinite(loss);
    if (ends || (healthy && checkpoints.is_due(at))) checkpoints.save(at, /*prune=*/healthy);
    if (ends) break;
  }
  if (at.step >= last_step) return 0;
  inform("stopped early. To go on, add --resume auto");
  return 128 + (stop_signal() != 0 ? stop_signal() : SIGTERM);
}

}  // namespace optireduce::train
