#include "sharding/backward.h"

#include <utility>
#include <vector>

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>

namespace optireduce::sharding::detail {
namespace {

using Callbacks = std::vector<std::function<void()>>;

/// Set during a nested pass, which the engine runs on the thread that asked for it.
thread_local Callbacks* postponed = nullptr;

}  // namespace

bool inside_backward() {
  return torch::autograd::get_current_graph_task_id() >= 0;
}

void after_outermost_backward(std::function<void()> callback) {
  if (postponed) return postponed->push_back(std::move(callback));
  after_innermost_backward(std::move(callback));
}

void after_innermost_backward(std::function<void()> callback) {
  torch::autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

void run_nested_backward(const Tensors& outputs, const Tensors& gradients) {
  Callbacks callbacks;
  {
    Callbacks* const outer = std::exchange(postponed, &callbacks);
    c10::AutogradState& state = c10::AutogradState::get_tls_state();
    const auto restore = c10::make_scope_exit([&, threaded = state.get_multithreading_enabled()] {
      postponed = outer;
      state.set_multithreading_enabled(threaded);
    });
    state.set_multithreading_enabled(false);  // A GPU's own thread would not see `postponed`.
    torch::autograd::backward(outputs, gradients);
  }
  for (auto& callback : callbacks) after_outermost_backward(std::move(callback));
}

}  // namespace optireduce::sharding::detail
