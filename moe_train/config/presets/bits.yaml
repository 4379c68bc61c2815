# The tiny model on bits, one at a time and in runs. A row holds seven bytes.
model: {init_std: 0.04}
data: {train: builtin, tokenizer: bits, seq_len: 64, val_max_bytes: 10000}
optim: {schedule: wsd, decay_fraction: 0.4, min_lr_ratio: 0}
train: {steps: 700, batch_size: 32}
