# Several nodes of GPUs, with --deepspeed zero3. Bring your own text with data.train.
model:
  hidden_size: 2048
  layers: 16
  heads: 16
  moe: {experts: 64, top_k: 8, expert_size: 1024, router: sigmoid}
balance: {scope: global, bias_rate: 0.001}
data: {vocab_size: 49152, seq_len: 4096}
optim: {lr: 4e-4, warmup_steps: 2500}
train: {tokens: 1e11, batch_size: 1024, activation_checkpointing: true}
eval: {every: 1000}
checkpoint: {every: 500}
