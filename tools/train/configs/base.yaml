# 153 M parameters, for GPUs and the GPT-2 tokens that nanoGPT and llm.c prepare:
#     optireduce-train -f base.yaml -d train.bin --token-format u16 --gpus 0,1,2,3 --sharding full
model:
  name: base
  dtype: bf16
  hidden_size: 768
  num_layers: 12
  num_heads: 12
  kv_heads: 4
  intermediate_size: 2048
  vocab_size: 50304 # GPT-2's 50,257, rounded up to a multiple of 64.
  max_seq_len: 1024
  rope_theta: 10000

trainer:
  learning_rate: 6e-4
  lr_schedule: cosine
  warmup_steps: 500
  weight_decay: 0.1
  batch_size: 8
  gradient_accumulation: 8
  activation_checkpointing: true
  max_steps: 20000
  save_interval: 1000
  max_checkpoints: 3
  checkpoint_dir: checkpoints/base
