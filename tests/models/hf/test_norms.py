import pytest
import torch
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

from moe_train.models.hf.norms import fuse_norms
from moe_train.models.transformer.fused import FusedRMSNorm


@pytest.mark.parametrize(
    ("norm", "is_fused"),
    [
        (GraniteMoeRMSNorm(8, 1e-3), True),
        (torch.nn.RMSNorm(8, 1e-5), True),
        (Gemma2RMSNorm(8), True),  # it adds 1 to its weight
        (Qwen3NextRMSNormGated(8), False),
        (torch.nn.LayerNorm(8, bias=False), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_only_a_norm_that_computes_the_same_is_replaced(norm, is_fused):
    model, inputs = torch.nn.Sequential(norm), torch.randn(3, 8) / 30
    fuse_norms(model)
    assert isinstance(model[0], FusedRMSNorm) == is_fused
    assert model[0].weight is norm.weight
    if is_fused:
        torch.testing.assert_close(model(inputs), norm(inputs))
