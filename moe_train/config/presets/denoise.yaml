# The tiny model, which restores rows of bytes that noise has partly replaced.
model: {init_std: 0.04}
objective: {name: denoise, curriculum_steps: 100}
data: {train: builtin, tokenizer: bytes, seq_len: 64}
optim: {schedule: wsd, decay_fraction: 0.4, min_lr_ratio: 0}
train: {steps: 700, batch_size: 32}
