#include "tools/train/llama.h"

#include <utility>

namespace optireduce::train {
namespace {

constexpr double kNormEpsilon = 1e-5;
constexpr double kInitialDeviation = 0.02;

template <class Module>
Module initialized(Module module) {
  module->weight.detach().normal_(0, kInitialDeviation);
  return module;
}

torch::nn::Linear projection(std::int64_t from, std::int64_t to) {
  return initialized(torch::nn::Linear(torch::nn::LinearOptions(from, to).bias(false)));
}

/// Not a buffer, so that checkpoints do not depend on the length of a sample.
Rotation rotation_for(const torch::Tensor& x, const ModelConfig& config) {
  const auto exact = x.options().dtype(torch::kFloat);
  const torch::Tensor exponents =
      torch::arange(0, config.head_size(), 2, exact) / config.head_size();
  const torch::Tensor angles =
      torch::outer(torch::arange(x.size(1), exact), 1 / torch::pow(config.rope_theta, exponents))
          .unsqueeze(1);  // The same for every head.
  const torch::Tensor cos = angles.cos();
  const torch::Tensor sin = angles.sin();
  return {torch::cat({cos, cos}, -1).to(x.dtype()), torch::cat({-sin, sin}, -1).to(x.dtype())};
}

/// Turns each element of a head's first half, together with its partner in the second.
torch::Tensor rotated(const torch::Tensor& heads, const Rotation& rotation) {
  return torch::addcmul(heads * rotation.cos, heads.roll(heads.size(-1) / 2, -1), rotation.sin);
}

}  // namespace

RmsNorm::RmsNorm(std::int64_t size) : weight(register_parameter("weight", torch::ones(size))) {}

torch::Tensor RmsNorm::forward(const torch::Tensor& x) const {
  return torch::rms_norm(x, weight.sizes(), weight, kNormEpsilon);
}

Attention::Attention(const ModelConfig& config)
    : head_size(config.head_size()),
      q_proj(register_module("q_proj", projection(config.hidden_size, config.hidden_size))),
      k_proj(
          register_module("k_proj", projection(config.hidden_size, config.kv_heads * head_size))),
      v_proj(
          register_module("v_proj", projection(config.hidden_size, config.kv_heads * head_size))),
      o_proj(register_module("o_proj", projection(config.hidden_size, config.hidden_size))) {}

torch::Tensor Attention::forward(const torch::Tensor& x, const Rotation& rotation) {
  const torch::Tensor query = rotated(q_proj(x).unflatten(-1, {-1, head_size}), rotation);
  const torch::Tensor key = rotated(k_proj(x).unflatten(-1, {-1, head_size}), rotation);
  const torch::Tensor value = v_proj(x).unflatten(-1, {-1, head_size});
  const torch::Tensor attended = torch::scaled_dot_product_attention(
      query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), /*attn_mask=*/{},
      /*dropout_p=*/0, /*is_causal=*/true, /*scale=*/{},
      /*enable_gqa=*/key.size(2) < query.size(2));
  return o_proj(attended.transpose(1, 2).flatten(2));
}

SwiGlu::SwiGlu(const ModelConfig& config)
    : gate_proj(
          register_module("gate_proj", projection(config.hidden_size, config.intermediate_size))),
      up_proj(register_module("up_proj", projection(config.hidden_size, config.intermediate_size))),
      down_proj(
          register_module("down_proj", projection(config.intermediate_size, config.hidden_size))) {}

torch::Tensor SwiGlu::forward(const torch::Tensor& x) {
  const torch::Tensor gate = torch::silu(gate_proj(x));
  return down_proj(gate * up_proj(x));
}

Layer::Layer(const ModelConfig& config,
             std::optional<sharding::ActivationCheckpointer> checkpointer)
    : input_layernorm(
          register_module("input_layernorm", std::make_shared<RmsNorm>(config.hidden_size))),
      self_attn(register_module("self_attn", std::make_shared<Attention>(config))),
      post_attention_layernorm(register_module("post_attention_layernorm",
                                               std::make_shared<RmsNorm>(config.hidden_size))),
      mlp(register_module("mlp", std::make_shared<SwiGlu>(config))),
      checkpoint(std::move(checkpointer)) {}

torch::Tensor Layer::forward(const torch::Tensor& x, const Rotation& rotation) {
  const auto compute = [this, rotation](const torch::Tensor& input) {
    const torch::Tensor h = input + self_attn->forward(input_layernorm->forward(input), rotation);
    return h + mlp->forward(post_attention_layernorm->forward(h));
  };
  return checkpoint ? (*checkpoint)(compute, x) : compute(x);
}

Llama::Llama(const ModelConfig& model, const std::function<torch::nn::AnyModule()>& make_layer)
    : config(model), embed_tokens(nullptr), lm_head(nullptr) {
  embed_tokens = register_module(
      "embed_tokens", initialized(torch::nn::Embedding(config.vocab_size, config.hidden_size)));
  const auto list = register_module("layers", std::make_shared<Module>());
  for (std::int64_t i = 0; i < config.num_layers; ++i) {
    list->register_module(std::to_string(i), layers.emplace_back(make_layer()).ptr());
  }
  norm = register_module("norm", std::make_shared<RmsNorm>(config.hidden_size));
  lm_head = register_module("lm_head", projection(config.hidden_size, config.vocab_size));
}

torch::Tensor Llama::forward(const torch::Tensor& tokens) {
  torch::Tensor x = embed_tokens(tokens);
  const Rotation rotation = rotation_for(x, config);
  for (torch::nn::AnyModule& layer : layers) x = layer.forward(x, rotation);
  return lm_head(norm->forward(x));
}

torch::Tensor next_token_loss(const torch::Tensor& logits, const torch::Tensor& targets) {
  return torch::cross_entropy_loss(logits.flatten(0, 1).to(torch::kFloat), targets.flatten());
}

}  // namespace optireduce::train
