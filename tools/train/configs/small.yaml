# 4.9 M parameters, for a few megabytes of text on several ranks:
#     optireduce-train -f small.yaml -d book.txt --ranks 4 --sharding zero1
model:
  name: small
  hidden_size: 256
  num_layers: 6
  num_heads: 8
  kv_heads: 4
  intermediate_size: 768
  vocab_size: 256
  max_seq_len: 128
  rope_theta: 10000

trainer:
  learning_rate: 2e-3
  lr_schedule: cosine
  warmup_steps: 100
  weight_decay: 0.1
  batch_size: 4
  num_epochs: 2
  checkpoint_dir: checkpoints/small
