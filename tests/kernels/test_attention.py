import random

import pytest
import torch

from moe_train_kernels.attention import packed_attention


def masked_softmax(queries, keys, values, positions, scale):
    keys, values = (x.repeat_interleave(queries.shape[2] // x.shape[2], 2) for x in (keys, values))
    document = (positions == 0).cumsum(1)
    visible = (document[:, :, None] == document[:, None, :]).tril()
    scores = torch.einsum("rqhd,rkhd->rhqk", queries, keys) * scale
    weights = scores.where(visible[:, None], -torch.inf).softmax(-1)
    return torch.einsum("rhqk,rkhd->rqhd", weights, values)


@pytest.mark.parametrize("seed", range(12))
def test_output_and_gradients_match_a_float64_masked_softmax(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    length = [1, 257, 600][seed] if seed < 3 else rng.randint(2, 90)
    kv_heads, group, size = rng.randint(1, 2), rng.randint(1, 5), rng.choice([2, 8, 22, 64])
    steps = torch.arange(length)
    positions = steps - (steps * (torch.rand(2, length) < torch.tensor([[0], [0.05]]))).cummax(1)[0]
    shapes = [(2, length, heads, size) for heads in (kv_heads * group, kv_heads, kv_heads)]
    exact = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    upstream, results = torch.randn(shapes[0]), []
    for op, dtype in ((packed_attention, torch.float32), (masked_softmax, torch.float64)):
        output = op(*(x.to(dtype) for x in exact), positions, 0.4).double()
        results.append((output, *torch.autograd.grad(output, exact, upstream.double())))
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= 3e-6 * max(theirs.norm(), 1)
