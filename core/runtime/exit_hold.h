#pragma once

namespace optireduce::detail {

/// While any is held, exit() waits, for some seconds at most. A call may return before its peers
/// have all that they need of it, and exit() closes no group that is on a stack or the heap.
/// One thread uses each at a time.
class ExitHold {
 public:
  ExitHold();
  ~ExitHold() { release(); }
  ExitHold(const ExitHold&) = delete;
  ExitHold& operator=(const ExitHold&) = delete;

  bool held() const { return held_; }
  void take();
  void release();

 private:
  bool held_ = false;
};

}  // namespace optireduce::detail
