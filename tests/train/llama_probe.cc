// Saves a model's weights, logits and gradients for test_llama.py: llama_probe CONFIG OUTPUT

#include <iostream>

#include "optireduce/sharding/checkpoint.h"
#include "tools/train/llama.h"

namespace optireduce::train {
namespace {

void probe(const ModelConfig& config, const std::filesystem::path& output) {
  at::manual_seed(0);
  Llama model(config,
              [&] { return torch::nn::AnyModule(std::make_shared<Layer>(config, std::nullopt)); });
  // At their first values, attention is nearly even and the norms do nothing.
  for (const at::Tensor& weight : model.parameters()) weight.detach().normal_(0, 0.4);

  const std::int64_t length = config.max_seq_len;
  const at::Tensor tokens = at::randint(config.vocab_size, {3, length + 1}, at::kLong);
  const at::Tensor logits = model.forward(tokens.narrow(1, 0, length));
  next_token_loss(logits, tokens.narrow(1, 1, length)).backward();

  sharding::Extras results{.text = {{"parameters", std::to_string(config.parameters())}},
                           .tensors = {{"tokens", tokens}, {"logits", logits.detach()}}};
  for (const auto& weight : model.named_parameters()) {
    results.tensors["gradient." + weight.key()] = weight->grad();
  }
  sharding::save_checkpoint(output, sharding::Group::from_environment(), {model}, results);
}

}  // namespace
}  // namespace optireduce::train

int main(int argc, char** argv) try {
  if (argc != 3) throw optireduce::Error("usage: llama_probe CONFIG OUTPUT");
  optireduce::train::probe(optireduce::train::read_config(argv[1]).model, argv[2]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
