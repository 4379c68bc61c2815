"""The exchange alone, against the same experts on one process."""

from itertools import product

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from moe_train.engines.distributed import exchange
from moe_train.engines.distributed.recomputation import remembering
from moe_train.models.moe.experts import SwiGLUExperts
from tests.support.ranks import run_ranks

EXPERTS, SLOTS, WIDTH = 64, 8, 64


def experts_of(held=slice(None)):
    torch.manual_seed(0)
    stack = SwiGLUExperts(EXPERTS, WIDTH, 8)
    for parameter in stack.parameters():
        parameter.data = 0.2 * torch.randn(parameter.shape)[held]
    return stack


def tokens_of(rank, counts, among):
    """Each takes its experts among the first so many. Those from `EXPERTS` on are empty slots."""
    torch.manual_seed(1 + rank)
    indices = torch.rand(counts[rank], among).topk(SLOTS).indices.clamp_max(EXPERTS)
    return torch.randn(counts[rank], WIDTH), indices, torch.rand(indices.shape)


def gradients(compute, hidden, indices, weights, frozen):
    output = compute(hidden.requires_grad_(not frozen), indices, weights.requires_grad_(not frozen))
    output.square().sum().backward()
    return [output.detach(), *([] if frozen else [hidden.grad, weights.grad])]


def on_a_rank(cases):
    dist.init_process_group("gloo")
    rank, held, found = dist.get_rank(), EXPERTS // dist.get_world_size(), []
    for counts, among, rows_in_a_chunk, recomputed, frozen in cases:
        exchange._ROWS_IN_A_CHUNK = rows_in_a_chunk
        stack = experts_of(slice(rank * held, (rank + 1) * held))
        stack.exchange = exchange.Exchange(EXPERTS, dist.group.WORLD, dist.group.WORLD)

        def again(*inputs, stack=stack):
            return checkpoint(stack, *inputs, use_reentrant=False, context_fn=remembering)

        own = gradients(again if recomputed else stack, *tokens_of(rank, counts, among), frozen)
        found.append((own, [p.grad for p in stack.parameters()], stack.exchange.traffic))
    return found


def test_it_gives_one_processs_outputs_and_gradients_however_tokens_and_chunks_fall():
    # Unequal numbers of tokens; a rank with none; ranks that receive none; and nothing at all.
    routes = [((9, 5, 1, 7), 80), ((6, 0, 3, 2), 64), ((4, 4, 4, 4), 16), ((0, 0, 0, 0), 64)]
    cases = [(*own, *rest) for own in routes for rest in product((0, 256), *[(False, True)] * 2)]
    for case, *ranks in zip(cases, *run_ranks(4, on_a_rank, cases), strict=True):
        (counts, among, *_, frozen), whole = case, experts_of()
        for rank, (own, _, _) in enumerate(ranks):
            expected = gradients(whole, *tokens_of(rank, counts, among), frozen)
            torch.testing.assert_close(own, expected, rtol=1e-5, atol=1e-4)
        joined = [torch.cat(parts) for parts in zip(*(own[1] for own in ranks), strict=True)]
        expected = [p.grad for p in whole.parameters()]
        torch.testing.assert_close(joined, expected, rtol=1e-5, atol=1e-4)


def test_a_token_travels_once_to_a_rank_and_the_bytes_and_the_imbalance_are_counted():
    [(_, _, traffic)], _ = run_ranks(2, on_a_rank, [((500, 500), 64, 256, False, False)])
    own, other = (tokens_of(rank, (500, 500), 64)[1] for rank in (0, 1))
    leaving, arriving = int((own >= 32).any(1).sum()), int((other < 32).any(1).sum())
    # Out: the token with its weights and experts, and its sum's gradient. Back: the reverse.
    row, routes = 4 * WIDTH, 4 * SLOTS
    assert traffic.bytes_sent == leaving * (2 * row + routes + SLOTS) + arriving * (
        2 * row + routes
    )
    assert traffic.bytes_sent < 0.3 * 4 * row * (own >= 32).sum()  # as if each slot travelled
    first = int((own < 32).sum() + (other < 32).sum())
    assert (traffic.busiest, traffic.mean) == (max(first, 8000 - first), 4000)
