#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "core/clock.h"
#include "core/protocol/blame.h"
#include "core/protocol/path.h"

namespace optireduce::detail {

/// Finds the rank behind a group's failure. One that stops holds up all the others, who then give
/// up too, so the peer that a call is waiting for is seldom the cause. A group's levels share one.
class Inquest {
 public:
  /// `paths` is by rank in the whole group, with null for this one.
  Inquest(int rank, std::vector<Path*> paths) : rank_(rank), paths_(std::move(paths)) {}

  int ranks() const { return static_cast<int>(paths_.size()); }

  /// Returns the first failure that was heard of, since later ones are its consequences.
  Blame note_failure(const Blame& blame);
  /// The same for a rank that has gone. Leaving in peace fails only the calls that need the rank.
  Blame note_departure(int rank, const Blame& blame);
  /// A call has failed for this, which settles it.
  void convict(const Blame& blame) { cause_ = blame; }
  /// The failure, or else that this rank leaves in peace.
  Blame cause() const { return cause_.value_or(Blame{Blame::Fate::kLeft, rank_}); }

  /// Asks every peer's engine for a sign of life.
  void call_roll() const;
  std::vector<int> silent_since(Time roll_call) const;

 private:
  int rank_;
  std::vector<Path*> paths_;
  std::optional<Blame> cause_;
};

}  // namespace optireduce::detail
