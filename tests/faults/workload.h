#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "optireduce/communicator.h"
#include "tests/faults/shared.h"

namespace optireduce::detail {

/// A call whose kind, size and right result follow from its number.
class Exercise {
 public:
  Exercise(Communicator& group, std::uint64_t number, std::size_t most_elements);

  /// Waits, and fails the test if the call succeeded with a wrong result. Returns its error, or "".
  /// The buffers of a failed call are then overwritten.
  std::string finish();
  /// Whether nobody has written to a failed call's buffers since.
  bool untouched() const;

 private:
  enum class Kind : std::uint8_t {
    kAllreduce,
    kGradient,
    kReduceScatter,
    kAllGather,
    kBroadcast,
    kBarrier
  };

  Work post(Communicator& group);
  float value(int rank, std::size_t index) const;
  std::vector<float> values(std::size_t count) const;
  float expected(std::size_t index) const;

  std::uint64_t number_;
  int rank_;
  int ranks_;
  Kind kind_;
  std::size_t count_;
  std::vector<float> input_;
  std::vector<float> output_;
  Work work_;
};

/// An endless series of mixed calls, some blocking and some overlapping. Every result is checked.
class Workload {
 public:
  explicit Workload(Communicator& group, std::size_t most_elements = 1 << 19)
      : group_(group), most_elements_(most_elements) {}
  /// Fails the test if the buffers of a failed call have been written to.
  ~Workload();

  /// Makes `calls` more calls. Returns the first error, or "".
  std::string run(int calls);

  /// Goes on until a call fails or any rank sees `stop`. Rank 0 gives `progress` every few calls.
  std::string run_until(const Cue& stop, const Cue& progress);

 private:
  Communicator& group_;
  std::size_t most_elements_;
  std::uint64_t next_ = 0;
  std::deque<Exercise> failed_;
};

}  // namespace optireduce::detail
