#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace optireduce::train {

/// One long run of tokens. Any thread may read it.
class Dataset {
 public:
  virtual ~Dataset() = default;

  /// For messages.
  virtual std::string name() const = 0;

  virtual std::int64_t size() const = 0;
  virtual void read(std::int64_t first, std::span<std::int64_t> tokens) const = 0;

  /// Tells one dataset from another without reading all of it. Checkpoints keep it.
  virtual std::string fingerprint() const = 0;
};

}  // namespace optireduce::train
