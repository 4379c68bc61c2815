import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from moe_train_kernels.attention import native_attention, packed_attention, slot_attention


def masked_softmax(queries, keys, values, positions, scale, window=None, sinks=None):
    keys, values = (x.repeat_interleave(queries.shape[2] // x.shape[2], 2) for x in (keys, values))
    document = (positions == 0).cumsum(1)
    visible = (document[:, :, None] == document[:, None, :]).tril()
    visible = visible.triu(1 - window) if window else visible
    scores = torch.einsum("rqhd,rkhd->rhqk", queries, keys) * scale
    scores = scores.where(visible[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand_as(scores[..., :1])], -1)
    weights = scores.softmax(-1)[..., : keys.shape[1]]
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


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize(
    ("length", "window", "group"),
    [(1, 4, 1), (50, 1, 2), (50, 7, 3), (300, None, 2), (600, 128, 1), (600, 33, 5), (600, 300, 2)],
)
def test_so_they_do_with_a_window_and_with_sinks(length, window, group, has_sinks):
    torch.manual_seed(0)
    steps = torch.arange(length)
    positions = torch.stack([steps, steps % (length // 3 + 1)])
    exact = [torch.randn(2, length, n, 22).double().requires_grad_() for n in (2 * group, 2, 2)]
    sinks = [(3 * torch.randn(2 * group)).double().requires_grad_()] * has_sinks
    upstream, results = torch.randn_like(exact[0]), []
    for op, dtype in ((packed_attention, torch.float32), (masked_softmax, torch.float64)):
        output = op(*(x.to(dtype) for x in exact), positions, 0.4, window, *sinks).double()
        results.append((output, *torch.autograd.grad(output, exact + sinks, upstream)))
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= 3e-6 * max(theirs.norm(), upstream.norm())


@pytest.mark.parametrize(
    ("length", "window", "group", "size"),
    [(1, None, 1, 2), (51, 7, 3, 21), (257, None, 2, 64), (600, 300, 1, 40)],
)
def test_in_bf16_they_are_within_its_rounding(length, window, group, size):
    torch.manual_seed(0)
    steps = torch.arange(length)
    positions = torch.stack([steps, steps % (length // 3 + 1)])
    shapes = [(2, length, heads, size) for heads in (2 * group, 2, 2)]
    exact = [torch.randn(shape).bfloat16().double().requires_grad_() for shape in shapes]
    sinks = torch.randn(2 * group).double().requires_grad_()
    upstream, results = torch.randn(shapes[0]).bfloat16().double(), []
    for op, dtype in ((packed_attention, torch.bfloat16), (masked_softmax, torch.float64)):
        output = op(*(x.to(dtype) for x in exact), positions, 0.2, window, sinks)
        assert output.dtype == dtype
        results.append((output, *torch.autograd.grad(output.double(), [*exact, sinks], upstream)))
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= 2**-7 * max(theirs.norm(), 1)


def test_sinks_that_are_not_one_for_each_head_are_refused():
    ones = torch.ones(1, 3, 2, 4)
    with pytest.raises(ValueError, match="2 heads need a sink each"):
        packed_attention(ones, ones, ones, torch.arange(3)[None], 1.0, sinks=torch.ones(3))


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize(
    ("lengths", "counts"), [([1], [1]), ([9, 30, 5], [9, 4, 1]), ([600, 300, 600], [344, 43, 7])]
)
def test_queries_for_a_documents_last_tokens_give_those_tokens_results(lengths, counts, window):
    torch.manual_seed(0)
    positions = torch.cat([torch.arange(length) for length in lengths])
    firsts = (torch.tensor(lengths) - torch.tensor(counts)).repeat_interleave(torch.tensor(lengths))
    is_asked = positions >= firsts
    bounds, query_bounds = (torch.tensor([0, *x]).cumsum(0).int() for x in (lengths, counts))
    exact = [torch.randn(sum(lengths), n, 22).double().requires_grad_() for n in (6, 2, 2)]
    queries, keys, values = (x.float() for x in exact)
    sizes = bounds, max(lengths), 0.4, window, query_bounds
    actual = native_attention(queries[is_asked], keys, values, *sizes).double()
    expected = masked_softmax(*(x[None] for x in (*exact, positions)), 0.4, window)[0, is_asked]
    upstream = torch.randn_like(expected)
    results = [(x, *torch.autograd.grad(x, exact, upstream)) for x in (actual, expected)]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= 3e-6 * max(theirs.norm(), 1)


@pytest.mark.parametrize("query_bounds", [[0, 3, 4], [0, 0, 4], [0, 1, 3], [1, 2, 4]])
def test_queries_that_do_not_fit_their_documents_are_refused(query_bounds):
    queries, keys = torch.ones(4, 1, 4), torch.ones(6, 1, 4)
    with pytest.raises(ValueError, match="at most one for each key"):
        native_attention(
            queries, keys, keys, torch.tensor([0, 2, 6]), 4, query_bounds=torch.tensor(query_bounds)
        )


@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("group", "size", "value_size"), [(1, 64, 64), (3, 22, 9)])
def test_a_query_attends_to_its_own_slots_filled_places(
    group, size, value_size, dtype, cache_dtype
):
    torch.manual_seed(0)
    lengths = [1, 2, 17, 38, 41, 100]  # the last has gone round its ring
    queries = torch.randn(2 * group, len(lengths), 1, size, dtype=dtype).transpose(0, 1)
    keys, values = (torch.randn(len(lengths), 2, 41, x).to(cache_dtype) for x in (size, value_size))
    for slot, length in enumerate(lengths):
        keys[slot, :, length:] = values[slot, :, length:] = torch.nan
    output = slot_attention(queries, keys, values, torch.tensor(lengths), 0.3)
    for slot, length in enumerate(lengths):
        own = queries[slot], keys[slot, :, :length], values[slot, :, :length]
        expected = scaled_dot_product_attention(
            *(x.double() for x in own), scale=0.3, enable_gqa=True
        )
        torch.testing.assert_close(output[slot], expected.transpose(0, 1).to(dtype))


def test_a_slot_without_a_filled_place_is_refused():
    ones = torch.ones(1, 1, 1, 4)
    with pytest.raises(IndexError, match="out of range"):
        slot_attention(ones, ones, ones, torch.tensor([0]), 1.0)
