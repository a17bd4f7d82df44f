#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <torch/nn/modules/container/any.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include "optireduce/sharding/activations.h"
#include "tools/train/settings/config.h"

// Llama's decoder. Its parameters have the names and the layout that transformers gives them.

namespace optireduce::train {

/// The cosine and the sine of each position's angles.
struct Rotation {
  torch::Tensor cos, sin;
};

struct RmsNorm : torch::nn::Module {
  explicit RmsNorm(std::int64_t size);
  torch::Tensor forward(const torch::Tensor& x) const;

  torch::Tensor weight;
};

/// Causal, with rotary embeddings, and with groups of query heads that share a key and a value.
struct Attention : torch::nn::Module {
  explicit Attention(const ModelConfig& config);
  torch::Tensor forward(const torch::Tensor& x, const Rotation& rotation);

  std::int64_t head_size;
  torch::nn::Linear q_proj, k_proj, v_proj, o_proj;
};

struct SwiGlu : torch::nn::Module {
  explicit SwiGlu(const ModelConfig& config);
  torch::Tensor forward(const torch::Tensor& x);

  torch::nn::Linear gate_proj, up_proj, down_proj;
};

/// With a checkpointer, it keeps only its input, and backward computes the rest again.
struct Layer : torch::nn::Module {
  Layer(const ModelConfig& config, std::optional<sharding::ActivationCheckpointer> checkpointer);
  torch::Tensor forward(const torch::Tensor& x, const Rotation& rotation);

  std::shared_ptr<RmsNorm> input_layernorm;
  std::shared_ptr<Attention> self_attn;
  std::shared_ptr<RmsNorm> post_attention_layernorm;
  std::shared_ptr<SwiGlu> mlp;
  std::optional<sharding::ActivationCheckpointer> checkpoint;
};

struct Llama : torch::nn::Module {
  /// `make_layer` gives a Layer, or a wrapper with the same forward.
  Llama(const ModelConfig& model, const std::function<torch::nn::AnyModule()>& make_layer);

  /// From {batch, length} token ids to {batch, length, vocab_size} logits.
  torch::Tensor forward(const torch::Tensor& tokens);

  ModelConfig config;
  torch::nn::Embedding embed_tokens;
  std::vector<torch::nn::AnyModule> layers;
  std::shared_ptr<RmsNorm> norm;
  torch::nn::Linear lm_head;
};

/// The mean cross-entropy, which is computed in single precision whatever the logits are.
torch::Tensor next_token_loss(const torch::Tensor& logits, const torch::Tensor& targets);

}  // namespace optireduce::train
