# The tiny model, with four pools of experts. The names are labels: nothing supervises them.
model:
  init_std: 0.04
  moe:
    expert_size: 64
    groups: {knowledge: {experts: 16, top_k: 2}, skill: 8, meta: 4, safety: 2}
data: {train: builtin, seq_len: 128}
optim: {schedule: wsd, decay_fraction: 0.4, min_lr_ratio: 0}
train: {steps: 700}
