#include "core/runtime/delivery_choice.h"

#include <atomic>
#include <string>

#include "optireduce/error.h"

namespace optireduce::detail {
namespace {

thread_local DeliveryChoice innermost;
std::atomic<void (*)(bool)> scope_observer = nullptr;

void switch_to(const DeliveryChoice& choice) {
  const auto in_scope = [] { return innermost.kind != DeliveryChoice::Kind::kUnset; };
  const bool was_in_scope = in_scope();
  innermost = choice;
  if (const auto observer = scope_observer.load(); observer && in_scope() != was_in_scope)
    observer(in_scope());
}

const DeliveryChoice& checked(const DeliveryChoice& choice) {
  if (choice.timeout && (choice.timeout->count() <= 0 || *choice.timeout > Settings::kMaxTimeout)) {
    throw Error("a bounded scope's timeout must be above 0 and at most 24 hours, not " +
                std::to_string(choice.timeout->count()) + " microseconds");
  }
  return choice;
}

bool is_bounded(const Settings& settings, const DeliveryChoice& scope, bool gradient) {
  if (settings.always_exact) return false;
  if (scope.kind != DeliveryChoice::Kind::kUnset)
    return scope.kind == DeliveryChoice::Kind::kBounded;
  return settings.bounded == BoundedCalls::kAll ||
         (settings.bounded == BoundedCalls::kGradients && gradient);
}

}  // namespace

DeliveryChoice current_delivery() {
  return innermost;
}

DeliveryScope::DeliveryScope(const DeliveryChoice& choice) : outer_(innermost) {
  switch_to(checked(choice));
}

DeliveryScope::~DeliveryScope() {
  switch_to(outer_);
}

void observe_scopes(void (*observer)(bool in_scope)) {
  scope_observer = observer;
}

Delivery choose_delivery(const Settings& settings, const DeliveryChoice& scope, bool gradient) {
  if (!is_bounded(settings, scope, gradient)) return {};
  const auto timeout = scope.timeout ? scope.timeout : settings.timeout;
  if (settings.strict && !timeout) {
    throw Error(
        "OPTIREDUCE_STRICT needs a timeout: set GLOO_DPDK_TIMEOUT, or give one to the bounded "
        "scope");
  }
  return {settings.strict ? Mode::kStrict : Mode::kBounded,
          timeout.value_or(std::chrono::microseconds(0))};
}

}  // namespace optireduce::detail
