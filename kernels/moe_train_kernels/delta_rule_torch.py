"""The gated delta rule in PyTorch's ops, a chunk of tokens at a time. It is the reference."""

import torch
from torch import Tensor

CHUNK = 64
_NORM_EPSILON = 1e-6


def scan(
    queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor, states: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the outputs [R, L, value heads, V], and the states after the last token.

    All tensors have one dtype. A log decay may be -inf, which clears the state.
    """
    if not values.shape[1]:
        return values, states
    group = values.shape[2] // keys.shape[2]
    queries = _unit(queries).repeat_interleave(group, 2) * queries.shape[3] ** -0.5
    keys = _unit(keys).repeat_interleave(group, 2)
    by_head = (x.transpose(1, 2) for x in (queries, keys, values, log_decays, betas))
    outputs = []
    for chunk in zip(*(x.split(CHUNK, 2) for x in by_head), strict=True):
        output, states = _read_chunk(states, *chunk)
        outputs.append(output)
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), states


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _NORM_EPSILON)


def _read_chunk(
    states: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor
) -> tuple[Tensor, Tensor]:
    """Take C tokens, with the heads before them: [R, heads, C, size], and [R, heads, C]."""
    betas = betas[..., None]
    from_start = log_decays.cumsum(-1).exp()[..., None]  # [R, heads, C, 1]
    between = _decays_between(log_decays)  # [R, heads, C, C]
    updates = betas * (values - from_start * (keys @ states))
    if keys.shape[2] > 1:  # each update also corrects for the chunk's earlier ones
        recalled = betas * (keys @ keys.mT) * between
        updates = torch.linalg.solve_triangular(recalled, updates, upper=False, unitriangular=True)
    output = from_start * (queries @ states) + ((queries @ keys.mT) * between) @ updates
    return output, from_start[:, :, -1:] * states + (keys.mT * between[:, :, -1:]) @ updates


def _decays_between(log_decays: Tensor) -> Tensor:
    """Return at [i, j] what is left at token i of token j's write, and 0 if j is later.

    Each is summed by itself, since a difference of two running sums loses digits, and makes a NaN
    of two infinities.
    """
    terms = log_decays[..., None].expand(*log_decays.shape, log_decays.shape[-1])
    return terms.tril(-1).cumsum(-2).exp().tril()
