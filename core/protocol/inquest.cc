#include "core/protocol/inquest.h"

namespace optireduce::detail {

Blame Inquest::note_failure(const Blame& blame) {
  if (!cause_) cause_ = blame;
  return *cause_;
}

Blame Inquest::note_departure(int rank, const Blame& blame) {
  const bool in_peace = blame == Blame{Blame::Fate::kLeft, rank};
  return in_peace ? cause_.value_or(blame) : note_failure(blame);
}

void Inquest::call_roll() const {
  for (Path* const path : paths_) {
    if (path != nullptr) path->hail();
  }
}

std::vector<int> Inquest::silent_since(Time roll_call) const {
  std::vector<int> silent;
  for (int rank = 0; rank < ranks(); ++rank) {
    const Path* const path = paths_[rank];
    if (path != nullptr && path->alive() && path->last_answer() < roll_call) silent.push_back(rank);
  }
  return silent;
}

}  // namespace optireduce::detail
