# One GPU. Bring your own text with data.train.
model:
  hidden_size: 512
  layers: 8
  heads: 8
  moe: {experts: 32, top_k: 4, expert_size: 256, router: sigmoid}
balance: {bias_rate: 0.001}
data: {vocab_size: 16384, seq_len: 1024}
optim: {lr: 1e-3, warmup_steps: 200}
train: {steps: 10000, batch_size: 128}
eval: {every: 500}
checkpoint: {every: 500}
