import math
from collections import Counter
from fractions import Fraction

import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_train.routing.capacity import within_capacity
from moe_train.routing.noise import keyed_uniform
from tests.support.routing import tokens_of

EXPERTS = 4


@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    tenths=st.integers(1, 12),
    seed=st.integers(0, 99),
    kept=st.sampled_from([0, 0.6, 1]),
)
def test_capacity_is_that_of_a_token_by_token_loop(lengths, tenths, seed, kept):
    generator = torch.Generator().manual_seed(seed)
    tokens = tokens_of([[t for length in lengths for t in range(length)]] * 2)
    some = (torch.rand(len(tokens.ids), generator=generator) < kept).nonzero()[:, 0]
    tokens = tokens.take(some, 0)  # as on a path
    bias = torch.tensor([0.5, 0.2, 0, 0, 0])
    indices = (torch.rand(len(some), EXPERTS + 1, generator=generator) + bias).topk(2).indices

    expected, taken = indices.clone(), Counter()
    for token, (_, position, _, row, column) in enumerate(zip(*tokens[:5], strict=True)):
        for slot, expert in enumerate(indices[token].tolist()):
            key = int(row), int(column - position), expert
            if taken[key] < math.ceil(Fraction(tenths, 10) * (int(position) + 1)):
                taken[key] += 1
            else:
                expected[token, slot] = EXPERTS
    assert torch.equal(within_capacity(indices, tokens, EXPERTS, tenths / 10), expected)


def test_keyed_noise_is_uniform_and_unrelated_between_neighbouring_keys():
    draws = [keyed_uniform(4, torch.arange(5000), step) for step in (0, 1)]
    columns = torch.cat([*draws, draws[0].roll(1, 0)], 1).T
    assert (torch.corrcoef(columns) - torch.eye(12)).abs().max() < 0.05
    assert (draws[0].histc(10, 0, 1) / 2000 - 1).abs().max() < 0.08
    assert 0 < columns.min() < columns.max() < 1
