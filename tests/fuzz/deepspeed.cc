// The input is a DeepSpeed file. What is accepted must be usable for training, agree with what a
// plain JSON parser finds in it, and mean the same with comments around it.

#include "optireduce/sharding/deepspeed.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <tuple>

#include "tests/fuzz/fuzz.h"

namespace optireduce::fuzz {
namespace {

using nlohmann::json;
using sharding::DeepSpeedConfig;

constexpr int kRanks = 4;

auto meaning(const DeepSpeedConfig& config) {
  return std::tuple(config.micro_batch_size, config.gradient_accumulation_steps, config.stage,
                    config.gradient_clipping, config.offload, config.precision,
                    config.optimizer.type, config.learning_rate(7), config.ignored_keys);
}

void check_usable(const DeepSpeedConfig& config) {
  require(config.micro_batch_size > 0 && config.gradient_accumulation_steps > 0, "a step has data");
  require(config.stage >= 0 && config.stage <= 3, "the stage exists");
  require(config.gradient_clipping > 0, "clipping leaves something");
  require(config.reduce_bucket_size > 0, "a bucket holds something");
  require(config.loss_scale.initial_scale > 0 && config.loss_scale.window > 0, "a loss can scale");
  require(config.optimizer.beta1 < 1 && config.optimizer.beta2 < 1 && config.optimizer.eps > 0,
          "Adam never divides by zero");
  for (const std::int64_t step : {INT64_C(0), INT64_C(1), INT64_C(2000), INT64_MAX}) {
    const double rate = config.learning_rate(step);
    require(std::isfinite(rate) && rate >= 0, "the learning rate is a number, and not negative");
  }
}

void check_against_plain_json(std::string_view text, const DeepSpeedConfig& config) {
  const json root = json::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto agrees = [&](const char* path, double value) {
    const json::json_pointer place(path);
    return !root.contains(place) || !root.at(place).is_number() || root.at(place) == value;
  };
  const double micro = config.micro_batch_size;
  require(agrees("/train_batch_size", micro * config.gradient_accumulation_steps * kRanks) &&
              agrees("/train_micro_batch_size_per_gpu", micro) &&
              agrees("/gradient_accumulation_steps", config.gradient_accumulation_steps) &&
              agrees("/zero_optimization/stage", config.stage) &&
              agrees("/optimizer/params/lr", config.optimizer.lr),
          "a number in the file is the number that is used");
  const auto lacks = [&](const char* path) {
    return root.is_object() && !root.contains(json::json_pointer(path));
  };
  const DeepSpeedConfig usual;
  require((!lacks("/zero_optimization/stage") || config.stage == usual.stage) &&
              (!lacks("/optimizer/params/lr") || config.optimizer.lr == usual.optimizer.lr),
          "no other key passes for one that is absent");
}

}  // namespace

void check(Input input) {
  const std::string text(input.rest());
  const std::string file = file_with(text);
  DeepSpeedConfig config;
  if (!succeeds([&] { config = sharding::read_deepspeed_config(file, kRanks); }, file)) return;
  check_usable(config);
  check_against_plain_json(text, config);
  const std::string commented = file_with(text + "\n// \"a\": {\n/* ], */");
  require(meaning(sharding::read_deepspeed_config(commented, kRanks)) == meaning(config),
          "comments change nothing");
}

}  // namespace optireduce::fuzz
