# 30.5B parameters, of which 3.4B are active, in the shape of Qwen3-30B-A3B.
model:
  hidden_size: 2048
  layers: 48
  heads: 32
  kv_heads: 4
  head_size: 128
  rope_theta: 1000000
  init_std: 0.02
  moe: {experts: 128, top_k: 8, expert_size: 768}
data:
  vocab_size: 151936
  seq_len: 4096
optim:
  lr: 3e-4
  warmup_steps: 1000
train:
  steps: 20000
  batch_size: 512
  expert_parallel: 8  # within a node, where the links are fast
  activation_checkpointing: true
eval:
  every: 500
checkpoint:
  every: 500
