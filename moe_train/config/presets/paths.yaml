# The tiny model, in which each token chooses how much feed-forward work it gets.
model:
  init_std: 0.04
  paths: {enabled: true}
data: {train: builtin, seq_len: 128}
optim: {schedule: wsd, decay_fraction: 0.4, min_lr_ratio: 0}
train: {steps: 700}
