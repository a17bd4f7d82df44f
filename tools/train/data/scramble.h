#pragma once

#include <cstdint>

namespace optireduce::train {

/// A well-mixed number from two, by SplitMix64's finalizer. Unlike the standard library's
/// distributions it is the same everywhere, and resuming a checkpoint depends on that.
constexpr std::uint64_t scramble(std::uint64_t key, std::uint64_t value) {
  std::uint64_t bits = key + (value + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

}  // namespace optireduce::train
