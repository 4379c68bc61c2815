# The tiny model, in which each head of each token chooses which earlier layers it reads.
model:
  init_std: 0.04
  connections: {kind: layers}
data: {train: builtin, seq_len: 128}
optim: {schedule: wsd, decay_fraction: 0.4, min_lr_ratio: 0}
train: {steps: 700}
