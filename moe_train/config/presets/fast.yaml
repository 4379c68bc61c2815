# The best loss for the time that we have found. `size` derives the widths, the batch, the learning
# rate and the length, here for a minute on a CPU.
size: {flops: 2.7e12}
model:
  moe: {router: sigmoid, shared_experts: 1}
data: {train: builtin}
balance: {bias_rule: quantile, load: 0, z: 0}
optim:
  name: muon
  muon_cubic_rounds: 4
  muon_momentum: 0.9
  betas: [0.5, 0.99]  # of what Muon leaves to AdamW
  lr_scale: {embedding: 10, output: 2}
  schedule: wsd
  decay_fraction: 0.7
  min_lr_ratio: 0
train: {precision: fastest}
