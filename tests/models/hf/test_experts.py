"""transformers' experts modules once they are taken over, on the fused op or not."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from moe_train.models.held_weights import set_encoding, supply
from moe_train.models.hf.experts import TransformersExperts
from moe_train.models.moe import unfused
from moe_train.models.moe.experts import factor_names
from moe_train_kernels.encoder import quantize
from moe_train_kernels.formats import INT8
from moe_train_kernels.matrices import Lent, decoded
from tests.kernels.test_experts import adapters, inputs
from tests.kernels.test_variants import built


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(("is_fused", "at_once"), [(True, 4), (False, 4), (False, 3)])
@pytest.mark.parametrize("family", ["aria.AriaExperts", "nemotron_h.NemotronHExperts"])
def test_adapters_get_the_gradients_of_the_merged_eager_module(
    family, is_fused, at_once, is_quantized, monkeypatch
):
    module = built(family).requires_grad_(False)
    module.act_fn = module.act_fn if is_fused else nn.Mish()
    stack, merged, factors = TransformersExperts(module, 4, 8, 4), {}, []
    assert (stack.why_unfused is None) == is_fused
    of_one_expert = sum(weight[0].numel() for weight in module.parameters())
    monkeypatch.setattr(unfused, "_DECODED_ON_A_CPU", at_once * of_one_expert)

    def upright(matrix):
        return matrix.mT if module.is_transposed else matrix

    for name, weight in stack.stacks().items():
        a, b = map(nn.Parameter, adapters(upright(weight), upright(weight), 2, 0)[:2])
        stored = quantize(weight, INT8) if is_quantized else weight
        merged[name], factors = decoded(stored, a.dtype) + upright(b @ a), [*factors, a, b]
        if is_quantized:
            module.register_parameter(name, nn.Parameter(stored.rows, requires_grad=False))
            set_encoding(module, name, stored.encoding)
        stack.lora_scales[name] = 1.0
        for own, factor in zip(factor_names(name), (a, b), strict=True):
            module.register_parameter(own, factor)

    hidden, indices, weights, *_ = inputs(width=8)
    routed = hidden, indices % 4, weights
    outputs = stack(*routed), torch.func.functional_call(module, merged, routed)
    learning = hidden, weights, *factors
    torch.testing.assert_close(*((x, torch.autograd.grad(x.sum(), learning)) for x in outputs))


class Scribbling(Lent):
    """Lends only the busy experts, and spoils them when they come back."""

    def __init__(self, stack):
        self.stack, self.shape, self.device = stack.clone(), stack.shape, stack.device
        self.loans = []

    @contextmanager
    def borrow(self, busy, slots=0):
        self.loans.append(busy.nonzero().flatten().tolist())
        copy = self.stack.where(busy[:, None, None], torch.nan)
        yield copy
        copy.fill_(torch.nan)


def test_experts_off_the_op_borrow_only_those_that_have_tokens(monkeypatch):
    monkeypatch.setattr(unfused, "_DECODED_ON_A_CPU", 1)
    module = built("aria.AriaExperts").requires_grad_(False)
    module.act_fn = nn.Mish()
    stack = TransformersExperts(module, 4, 8, 4)
    hidden, indices, weights, *_ = inputs(width=8)

    def results():
        output = stack(hidden, 2 * (indices % 3), weights)  # 4 is an empty slot
        return output, *torch.autograd.grad(output.sum(), (hidden, weights))

    expected = results()
    lent = {name: Scribbling(weight) for name, weight in module.named_parameters()}
    supply(module, lent)
    torch.testing.assert_close(results(), expected, rtol=0, atol=0)
    assert lent["down_proj"].loans == [[0], [2], [2], [0]]
