"""These tests need only torch, Triton, transformers and pytest. With a GPU, they use it."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
