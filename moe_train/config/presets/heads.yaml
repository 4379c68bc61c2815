# Learns which of a frozen model's heads need to feed which. It downloads two small models.
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  connections: {kind: heads}
data: {train: builtin, seq_len: 96, val_max_bytes: 4000}
optim: {warmup_steps: 5}
train: {steps: 60, batch_size: 2}
eval: {every: 0}
log: {every: 5, diag_steps: 1, sample_tokens: 0}
