#include "c10d_backend/call_work.h"

#include <utility>

#include "c10d_backend/backward_wait.h"
#include "optireduce/error.h"

namespace optireduce::detail::pytorch {

CallWork::CallWork(int rank, c10d::OpType type, const char* title, at::TensorList inputs,
                   at::TensorList outputs, std::size_t lists)
    : c10d::Work(rank, type, title, title ? std::optional(inputs.vec()) : std::nullopt),
      outputs_(outputs.begin(), outputs.end()),
      lists_(lists) {
  call_->gpus().add(inputs);
  call_->gpus().add(outputs);
}

CallWork::~CallWork() {
  call_->keep_alive();
}

void CallWork::launch(bool blocking) {
  call_->set_profiler_end(std::exchange(recordFunctionEndCallback_, {}));
  call_->launch(blocking);
}

bool CallWork::isCompleted() {
  if (!call_->done()) return false;
  call_->settle();
  return true;
}

std::exception_ptr CallWork::exception() const {
  return call_->done() ? call_->settle() : nullptr;
}

bool CallWork::wait(std::chrono::milliseconds timeout) {
  if (!call_->await(timeout == kNoTimeout ? Deadline::max() : deadline_after(timeout))) {
    throw Error(c10::str("Operation timed out! The wait ended after ", timeout.count(),
                         " ms; the call itself is still pending"));
  }
  if (const std::exception_ptr error = call_->finish()) std::rethrow_exception(error);
  synchronize();
  return true;
}

FuturePtr CallWork::getFuture() {
  await_if_first_bucket(call_);
  return call_->future(value());
}

/// hasFutureResult() stays false, or the flight recorder would ask for one with every call.
FuturePtr CallWork::getFutureResult() {
  const auto verdict = [](c10::ivalue::Future& future) {
    using c10d::WorkResult;
    return c10::IValue(
        static_cast<int>(future.hasError() ? WorkResult::COMM_ERROR : WorkResult::SUCCESS));
  };
  return call_->future(value())->then(verdict, c10::IntType::get());
}

/// As under Gloo, one list is not nested.
c10::IValue CallWork::value() const {
  const at::TensorList all = outputs_;
  if (lists_ == 1) return all;
  const std::size_t length = all.size() / lists_;
  c10::List<c10::List<at::Tensor>> lists;
  for (std::size_t i = 0; i < lists_; ++i)
    lists.emplace_back(c10::List<at::Tensor>(all.slice(i * length, length)));
  return lists;
}

}  // namespace optireduce::detail::pytorch
