"""transformers' experts modules once they are taken over, on the fused op or not."""

import pytest
import torch
from torch import nn

from moe_train.models.hf.experts import TransformersExperts
from moe_train.models.moe.experts import factor_names
from moe_train_kernels.quantization import expand, quantize
from tests.kernels.test_experts import adapters, inputs
from tests.kernels.test_variants import built


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("family", ["aria.AriaExperts", "nemotron_h.NemotronHExperts"])
def test_adapters_get_the_gradients_of_the_merged_eager_module(family, is_fused, is_quantized):
    module = built(family).requires_grad_(False)
    module.act_fn = module.act_fn if is_fused else nn.Mish()
    stack, merged, factors = TransformersExperts(module, 4, 8, 4), {}, []
    assert (stack.why_unfused is None) == is_fused

    def upright(matrix):
        return matrix.mT if module.is_transposed else matrix

    for name, weight in stack.stacks().items():
        a, b = map(nn.Parameter, adapters(upright(weight), upright(weight), 2, 0)[:2])
        stored = quantize(weight, torch.int8) if is_quantized else weight
        merged[name], factors = expand(stored, a.dtype) + upright(b @ a), [*factors, a, b]
        module.register_parameter(name, nn.Parameter(stored, requires_grad=False))
        stack.lora_scales[name] = 1.0
        for own, factor in zip(factor_names(name), (a, b), strict=True):
            module.register_parameter(own, factor)

    hidden, indices, weights, *_ = inputs(width=8)
    routed = hidden, indices % 4, weights
    outputs = stack(*routed), torch.func.functional_call(module, merged, routed)
    learning = hidden, weights, *factors
    torch.testing.assert_close(*((x, torch.autograd.grad(x.sum(), learning)) for x in outputs))
