"""The fused ops of a Mixture-of-Experts training step. They need only torch."""

from moe_train_kernels.cross_entropy import linear_cross_entropy
from moe_train_kernels.experts import swiglu_experts
from moe_train_kernels.integration import register
from moe_train_kernels.variants import Variant

__all__ = ["Variant", "linear_cross_entropy", "register", "swiglu_experts"]
