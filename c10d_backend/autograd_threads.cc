// Autograd runs a GPU's part of backward on a thread of its own, which would not see a delivery
// scope around backward(). So while a thread has a scope, its backward passes run on that thread.

#include <c10/core/AutogradState.h>

#include "core/runtime/delivery_choice.h"

namespace optireduce::detail::pytorch {
namespace {

void keep_backward_here(bool in_scope) {
  thread_local bool was_threaded = true;
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  if (in_scope) was_threaded = state.get_multithreading_enabled();
  state.set_multithreading_enabled(!in_scope && was_threaded);
}

[[maybe_unused]] const bool kObservesScopes = (observe_scopes(keep_backward_here), true);

}  // namespace
}  // namespace optireduce::detail::pytorch
