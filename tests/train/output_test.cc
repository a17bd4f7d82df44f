#include <cmath>

#include "tests/train/harness.h"
#include "tools/train/output/log.h"
#include "tools/train/output/reporter.h"

namespace optireduce::train {
namespace {

constexpr Status kStatus{.metrics = {250, 2.5, 0.75, 0.002, 1.5, 0.0003},
                         .last_step = 1000,
                         .tokens_per_step = 512,
                         .steps_per_s = 10,
                         .memory_bytes = 412e6};

TEST(Output, JsonStaysValidWhenNumbersAreNotFinite) {
  Status status = kStatus;
  status.metrics.loss = NAN;
  status.metrics.grad_norm = INFINITY;
  EXPECT_EQ(json_line(status),
            R"({"step":250,"loss":null,"grad_norm":null,"learning_rate":0.002,"epoch":1.5,)"
            R"("it/s":10.0,"tokens/s":5120.0,"dropped":0.0003})");
}

TEST(Output, TheBarHasEveryFigureAndNeverWraps) {
  EXPECT_EQ(progress_bar(kStatus, 80),
            " 250/1000 [##------] loss 2.500  10.0 it/s  1:15 left  412 MB  0.03% dropped");
  for (int columns = 1; columns < 200; ++columns) {
    EXPECT_LT(std::ssize(progress_bar(kStatus, columns)), columns);
  }
}

TEST(Output, LongWaitsAreInHoursOrDays) {
  Status status = kStatus;
  status.steps_per_s = 0.1;
  EXPECT_THAT(text_line(status), HasSubstr(" 2:05:00 left"));
  status.last_step = 100'000;
  EXPECT_THAT(text_line(status), HasSubstr(" 12 days left"));
}

TEST(Output, LinesComeFirstThenEveryIntervalAndLast) {
  Reporter reporter(Display::kText, plan_of("log_interval: 4"), 11, [] { return 0.0; });
  std::vector<int> printed;
  for (int step = 3; step <= 11; ++step) {
    testing::internal::CaptureStdout();
    reporter.report({.step = step}, step == 11);
    if (!testing::internal::GetCapturedStdout().empty()) printed.push_back(step);
  }
  EXPECT_THAT(printed, ElementsAre(3, 5, 9, 11));
}

TEST(Output, ANameCannotForgeALineOrDriveTheTerminal) {
  EXPECT_EQ(stderr_of([] { warn("caf\xC3\xA9\n\x1b[2J\xC2\x9B"); }),
            "optireduce-train: warning: caf\xC3\xA9\\x0a\\x1b[2J\\xc2\\x9b\n");
}

}  // namespace
}  // namespace optireduce::train
