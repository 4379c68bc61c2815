"""What each objective asks of the positions in windows of events, [R, L, columns].

Each function gives the event whose values a position is to predict, and whether it is scored.
`counted` [R, L] is False for padding, and for events that are only context.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Aim(NamedTuple):
    source: Tensor  # [R, L] a position in the window
    scored: Tensor  # [R, L]


def next_event(counted: Tensor) -> Aim:
    places = _places(counted)
    return Aim((places + 1).clamp_max(counted.shape[1] - 1), pad(counted[:, 1:], (0, 1)))


def last_event(counted: Tensor, visible: bool) -> Aim:
    """The last position is not asked for a value that it can see."""
    last = _places(counted).where(counted, 0).amax(1, keepdim=True).expand_as(counted)
    return Aim(last, next_event(counted).scored if visible else counted)


def next_occurrence(counted: Tensor, triggers: Tensor) -> Aim:
    length = counted.shape[1]
    later = pad(_places(counted).where(triggers & counted, length)[:, 1:], (0, 1), value=length)
    nearest = later.flip(1).cummin(1).values.flip(1)
    return Aim(nearest.clamp_max(length - 1), next_event(counted).scored & (nearest < length))


def same_event(covered: Tensor) -> Aim:
    return Aim(_places(covered), covered)


def _places(like: Tensor) -> Tensor:
    return torch.arange(like.shape[1], device=like.device).expand_as(like)
