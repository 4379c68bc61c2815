# One node of GPUs, with --deepspeed zero2. Bring your own text with data.train.
model:
  hidden_size: 1024
  layers: 16
  heads: 16
  moe: {experts: 64, top_k: 6, expert_size: 384, shared_experts: 2, dense_layers: 1, router: sigmoid}
balance: {load: 0.0001, bias_rate: 0.001}
data: {vocab_size: 32768, seq_len: 2048}
optim: {lr: 6e-4, schedule: wsd, warmup_steps: 1000}
train: {tokens: 2e10, batch_size: 256}
eval: {every: 1000}
checkpoint: {every: 1000}
