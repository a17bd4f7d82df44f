#pragma once

#include <pthread.h>

#include <cfenv>

// What a thread sets aside while it drives a lane.

namespace optireduce::detail {

/// Ranks must round alike, whatever their callers' threads have set, such as flushing denormals.
class DefaultRounding {
 public:
  DefaultRounding() {
    fegetmode(&previous_);
    fesetmode(FE_DFL_MODE);
  }
  ~DefaultRounding() { fesetmode(&previous_); }
  DefaultRounding(const DefaultRounding&) = delete;
  DefaultRounding& operator=(const DefaultRounding&) = delete;

 private:
  femode_t previous_{};
};

class RaisedFlag {
 public:
  explicit RaisedFlag(bool& flag) : flag_(flag) { flag_ = true; }
  ~RaisedFlag() { flag_ = false; }
  RaisedFlag(const RaisedFlag&) = delete;
  RaisedFlag& operator=(const RaisedFlag&) = delete;

 private:
  bool& flag_;
};

class NoCancellation {
 public:
  NoCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &previous_); }
  ~NoCancellation() { pthread_setcancelstate(previous_, nullptr); }
  NoCancellation(const NoCancellation&) = delete;
  NoCancellation& operator=(const NoCancellation&) = delete;

 private:
  int previous_ = PTHREAD_CANCEL_ENABLE;
};

}  // namespace optireduce::detail
