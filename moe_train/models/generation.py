"""Draws tokens from logits."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_train.routing.noise import keyed_uniform

_BLOCK = 256  # tokens, near the root of a vocabulary's size


class Sampling(NamedTuple):
    max_new_tokens: int
    device: torch.device  # of the inputs. A sharded parameter's may be another
    min_new_tokens: int = 0
    temperature: float = 0.8  # 0 is greedy
    top_p: float = 0.95
    seed: int = 0
    stop_ids: tuple[int, ...] = ()  # tokens that end a sequence
    logprobs: bool = False  # whether a completion has them
    routes: bool = False  # likewise


def draw(logits: Tensor, alphabet: tuple[int, int], sampling: Sampling) -> Tensor:
    """Draw [T] ids from [T, V] by torch's generator, from the alphabet's first up to its second."""
    keys = torch.randint(2**62, logits.shape[:1], device=logits.device)
    return alphabet[0] + draw_by_keys(logits[:, slice(*alphabet)].float(), keys, sampling)


def draw_by_keys(logits: Tensor, keys: Tensor, sampling: Sampling) -> Tensor:
    """Draw [T] ids from [T, V] in fp32. All the chance in a draw comes from its 64-bit key."""
    if not sampling.temperature:
        return logits.argmax(1)
    weights = (logits - logits.amax(1, keepdim=True)).div_(sampling.temperature).exp_()
    if sampling.top_p < 1:
        weights.masked_fill_(weights < _least_in_nucleus(weights, sampling.top_p), 0)
    return _race(weights, keys)


def _race(weights: Tensor, keys: Tensor) -> Tensor:
    """Choose in proportion to the weights, by the Gumbel-max trick: a block, and then one in it.

    Logits are rounded differently in different batches. That changes a race only if it is a near
    tie, while it would move a point on the cumulative distribution across many unlikely tokens.
    Two rounds need far fewer random numbers than one.
    """
    blocks = pad(weights, (0, -weights.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    times = -keyed_uniform(_BLOCK + blocks.shape[1], keys, keys >> 32).log()
    block = (blocks.sum(2) / times[:, _BLOCK:]).argmax(1)
    members = blocks.take_along_dim(block[:, None, None], 1)[:, 0]
    return block * _BLOCK + (members / times[:, :_BLOCK]).argmax(1)


def _least_in_nucleus(weights: Tensor, top_p: float) -> Tensor:
    """Return [T, 1], the least of the fewest weights that make up `top_p` of a row's sum."""
    if weights.is_cpu:
        return torch.tensor([[_least_in_row(row, top_p)] for row in weights.detach().numpy()])
    falling = weights.sort(1, descending=True).values
    sums = falling.cumsum(1)
    return falling.gather(1, (sums < top_p * sums[:, -1:]).sum(1, keepdim=True))


def _least_in_row(weights: np.ndarray, top_p: float) -> float:
    """Return the same for one row, whose largest weight is 1, and sort only those that matter."""
    total = float(weights.sum())
    negligible = min(1.0, (1 - top_p) * total / len(weights))  # even if all had this weight
    falling = np.sort(weights[~(weights < negligible)])[::-1]
    count = np.searchsorted(falling.cumsum(dtype=np.float64)[:-1], top_p * total)
    return float(falling[count])
