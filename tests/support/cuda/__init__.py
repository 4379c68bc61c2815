"""A simulated CUDA device, for a build of torch that has none.

Tensors on it are ordinary tensors on `cuda:0`, so autograd, autocast, DDP, FSDP2 and DeepSpeed take
their GPU branches. Each kernel enforces CUDA's rules and then computes on the CPU. Nothing is
asynchronous, so it gives no timing and finds no race between streams.
"""
