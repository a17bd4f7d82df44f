#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "tests/core/link/scratch_folder.h"
#include "tests/error_of.h"
#include "tools/train/settings/plan.h"

namespace optireduce::train {

using detail::ScratchFolder;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

/// Lines 1 to 7 of a file.
inline constexpr const char* kModelYaml =
    "model:\n  hidden_size: 32\n  num_layers: 2\n  num_heads: 4\n  vocab_size: 256\n"
    "  max_seq_len: 16\n  rope_theta: 10000.0\n";

inline std::string stderr_of(const std::function<void()>& action) {
  testing::internal::CaptureStderr();
  EXPECT_NO_THROW(action());
  return testing::internal::GetCapturedStderr();
}

inline Plan plan_of(const std::string& trainer, const Flags& flags = {}, int ranks = 1) {
  return make_plan(parse_config(kModelYaml + ("trainer: {" + trainer + "}"), "a.yaml"), flags,
                   ranks);
}

}  // namespace optireduce::train
