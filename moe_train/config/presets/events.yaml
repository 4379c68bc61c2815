# The tiny model on a table of events: by default, the statements of Python's own library.
model: {init_std: 0.04}
data:
  train: builtin
  format: events
  seq_len: 64
  events: {sequence: module, order: position, inputs: [statement, depth, log_length]}
optim: {schedule: wsd, decay_fraction: 0.4, min_lr_ratio: 0}
train: {steps: 400, batch_size: 32}
