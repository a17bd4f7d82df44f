# Learns to spell in a minute on two cores. It reads any text file as bytes:
#     optireduce-train -f tiny.yaml -d book.txt
model:
  name: tiny
  hidden_size: 64
  num_layers: 2
  num_heads: 4
  kv_heads: 2
  intermediate_size: 192
  vocab_size: 256
  max_seq_len: 64
  rope_theta: 10000

trainer:
  learning_rate: 2e-3
  lr_schedule: cosine
  warmup_steps: 20
  batch_size: 8
  max_steps: 1000
  log_interval: 20
  save_interval: 250
  checkpoint_dir: checkpoints/tiny
