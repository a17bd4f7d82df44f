#include "core/runtime/tally.h"

#include <utility>

namespace optireduce::detail {
namespace {

thread_local const PartScope* innermost_scope = nullptr;

}  // namespace

void Tally::add(const Events::Finished& part) {
  const std::lock_guard lock(mutex_);
  total_.add(part);
}

Events::Finished Tally::total() const {
  const std::lock_guard lock(mutex_);
  return total_;
}

void Tally::set_report(const CallReport& report) {
  const std::lock_guard lock(mutex_);
  total_.report = report;
  total_.bounded |= report.dropped > 0;
}

PartScope::PartScope(std::shared_ptr<Tally> tally)
    : tally_(std::move(tally)), outer_(std::exchange(innermost_scope, this)) {}

PartScope::~PartScope() {
  innermost_scope = outer_;
}

std::shared_ptr<Tally> PartScope::current() {
  return innermost_scope != nullptr ? innermost_scope->tally_ : nullptr;
}

}  // namespace optireduce::detail
