# The tiny model, which sees a whole row and fills in its masked spans.
model: {init_std: 0.04}
objective: {name: masked}
data: {train: builtin, seq_len: 64}
optim: {schedule: wsd, decay_fraction: 0.4, min_lr_ratio: 0}
train: {steps: 700, batch_size: 32}
