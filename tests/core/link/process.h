#pragma once

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <functional>

namespace optireduce::detail {

/// A part of a test that runs in a process of its own. Its failures fail the test, and so does its
/// outlasting `limit`.
class Process {
 public:
  explicit Process(const std::function<void()>& body,
                   std::chrono::seconds limit = std::chrono::minutes(2))
      : pid_(fork_flushed()) {
    if (pid_ != 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::alarm(limit.count());
    try {
      body();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    exit_at_once();
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  /// Waits for it.
  ~Process() {
    int status = -1;
    if (pid_ > 0) ::waitpid(pid_, &status, 0);
    EXPECT_EQ(status, killed_ ? SIGKILL : 0)
        << (WIFSIGNALED(status) ? ::strsignal(WTERMSIG(status)) : "it failed above");
  }

  void signal(int number) {
    killed_ |= number == SIGKILL;
    if (pid_ > 0) ::kill(pid_, number);
  }

  /// For the body. No destructor or exit handler runs.
  [[noreturn]] static void exit_at_once() {
    std::fflush(nullptr);
    ::_exit(testing::Test::HasFailure() ? 1 : 0);
  }

 private:
  static pid_t fork_flushed() {
    std::fflush(nullptr);
    return ::fork();
  }

  pid_t pid_;
  bool killed_ = false;
};

inline void in_process(const std::function<void()>& body) {
  const Process process(body);
}

}  // namespace optireduce::detail
