"""A family's own eager attention, computed again in backward so that no scores are kept.

The scores grow with the square of the sequence length, and cost little beside a block's matmuls.
"""

from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from moe_train.models.hf.families import facts_of
from moe_train.models.shared_attention import attend_eagerly

RECOMPUTED = "eager_recomputed"


def can_recompute_attention(model: PreTrainedModel) -> bool:
    is_eager = model.config._attn_implementation in ("eager", RECOMPUTED)
    return is_eager and facts_of(model.config).may_recompute_attention


def recompute_attention(model: PreTrainedModel) -> None:
    model.config._attn_implementation = RECOMPUTED


def attend_recomputed(
    module: nn.Module, *tensors: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    def output_of(*inputs: Any) -> Tensor:
        return attend_eagerly(module, *inputs, **options)[0]

    return checkpoint(output_of, *tensors, use_reentrant=False), None


AttentionInterface.register(RECOMPUTED, attend_recomputed)
AttentionMaskInterface.register(RECOMPUTED, eager_mask)
