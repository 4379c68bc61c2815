# A few minutes on two CPU cores.
model: {init_std: 0.04}
data: {train: builtin, seq_len: 128}
optim: {schedule: wsd, decay_fraction: 0.4, min_lr_ratio: 0}
train: {steps: 700}
