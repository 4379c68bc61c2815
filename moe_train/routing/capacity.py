"""A limit on what an expert takes, which looks at no later token and no other document."""

import torch
from torch import Tensor

from moe_train.routing.context import Tokens
from moe_train.sequence_parts import Part

_APART = 2**32  # more than any count


def within_capacity(indices: Tensor, tokens: Tokens, experts: int, per_token: float) -> Tensor:
    """Empty the slots that would give an expert more than ceil(per_token * t) by token t."""
    wanted = indices.new_zeros(len(indices), experts + 1).scatter_(1, indices, 1)[:, :-1]
    beginning = tokens.numbers() - tokens.positions
    first = beginning.diff(prepend=beginning[:1] - 1) != 0  # of its document, among these tokens
    apart = (first.cumsum(0) * _APART)[:, None]  # so that no running extreme leaves a document

    total = wanted.cumsum(0)
    total = total - (total - wanted).where(first[:, None], 0).cummax(0).values
    # Less a little, or 1.1 * 10 would round up to 12.
    limit = ((tokens.positions + 1).double() * per_token - 1e-9).ceil().long()
    # What has been refused so far is the most by which the demand ever passed the limit.
    refused = ((total - limit[:, None]).clamp_min(0) + apart).cummax(0).values - apart
    before = refused.roll(1, 0).where(~first[:, None], 0)
    dropped = torch.nn.functional.pad(refused > before, (0, 1)).gather(1, indices)
    return indices.where(~dropped, experts)


@torch.compiler.disable
def part_within_capacity(
    part: Part, indices: Tensor, tokens: Tokens, experts: int, per_token: float
) -> Tensor:
    """The same, where other ranks have the rest of each sequence."""
    positions, slots = part.positions, indices.shape[1]
    own = indices.new_full((*positions[:, part.columns].shape, slots), experts)
    own[tokens.rows, tokens.columns - part.columns.start] = indices  # absent tokens want nothing
    everyone = Tokens.of(positions, positions, positions >= 0)
    taken = within_capacity(part.whole(own).flatten(0, 1), everyone, experts, per_token)
    return taken.view(*positions.shape, slots)[tokens.rows, tokens.columns]
