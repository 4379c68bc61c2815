"""The two fused ops of a Mixture-of-Experts training step. They need only torch."""

from moe_train_kernels.cross_entropy import linear_cross_entropy
from moe_train_kernels.experts import swiglu_experts

__all__ = ["linear_cross_entropy", "swiglu_experts"]
