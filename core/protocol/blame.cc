#include "core/protocol/blame.h"

#include "core/protocol/call_spec.h"

namespace optireduce::detail {
namespace {

constexpr int kRankBits = 12;
constexpr std::uint32_t kRankMask = (1 << kRankBits) - 1;
static_assert(kMaxRanks <= 1 << kRankBits);

}  // namespace

std::uint32_t Blame::pack() const {
  return culprit | witness << kRankBits | static_cast<int>(fate) << 2 * kRankBits;
}

std::optional<Blame> Blame::unpack(std::uint32_t word, int ranks) {
  const Blame blame{static_cast<Fate>(word >> 2 * kRankBits), static_cast<int>(word & kRankMask),
                    static_cast<int>(word >> kRankBits & kRankMask)};
  const bool sound = blame.fate <= Fate::kCutOff && blame.culprit < ranks && blame.witness < ranks;
  return sound ? std::optional(blame) : std::nullopt;
}

std::string Blame::describe() const {
  const std::string name = "rank " + std::to_string(culprit);
  switch (fate) {
    case Fate::kLeft:
      return name + " has left the group";
    case Fate::kDied:
      return name + " has exited or was killed";
    case Fate::kAwaited:
      return "rank " + std::to_string(witness) + " timed out waiting for " + name +
             "; the group's timeout sets this limit";
    case Fate::kCutOff:
      break;
  }
  return name + " timed out, cut off from every other rank";
}

}  // namespace optireduce::detail
