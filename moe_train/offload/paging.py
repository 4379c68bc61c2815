"""`disk` on a CPU: ops read the mapped files in place, and only two blocks are resident."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.module_tracker import ModuleTracker

from moe_train.offload.host_weights import HostWeight
from moe_train.offload.pages import Pages
from moe_train_kernels.matrices import Lent, Matrix

# If this share of a layer's experts has tokens, so will most of the next layer's.
_MOST_EXPERTS = 0.75


class Pager:
    """Follows a pass from block to block. It fetches the next one, and releases all others."""

    def __init__(self, stages: Sequence[Pages]) -> None:
        """Take the pages of each block, and last those of all that lies outside the blocks."""
        self._stages = stages
        self._busy: dict[int, list[int]] = {}  # by block: the experts that last had tokens
        self._autograd = ModuleTracker()  # which knows whether a backward pass is running

    def follow(self, blocks: Sequence[nn.Module]) -> None:
        """Add the hooks that tell it where a pass is."""
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(self._enter, number))
            block.register_forward_hook(partial(self._await_backward, number))

    def use_experts(self, number: int, busy: Tensor | None) -> None:
        """Fetch a block's busy experts, and behind them what the next block is likely to need."""
        self._enter(number)
        stage = self._stages[number]
        experts = list(range(stage.experts)) if busy is None else busy.nonzero()[:, 0].tolist()
        stage.fetch(experts)
        self._busy[number] = experts
        self._fetch_following(number, is_crowded=len(experts) >= _MOST_EXPERTS * stage.experts)

    @torch.compiler.disable
    def _enter(self, number: int, *_: object) -> None:
        kept = number, self._following(number)
        for other, stage in enumerate(self._stages):
            if other not in kept:
                stage.release()
        self._stages[number].fetch()
        if not self._stages[number].experts:
            self._fetch_following(number, is_crowded=False)

    @torch.compiler.disable
    def _await_backward(self, number: int, _: nn.Module, __: object, output: object) -> None:
        hidden = tree_leaves(output)[0]
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(partial(self._enter, number))

    def _following(self, number: int) -> int:
        """Return the stage that comes next. A block that is recomputed is part of backward."""
        return number - 1 if self._autograd.is_bw else number + 1

    def _fetch_following(self, number: int, is_crowded: bool) -> None:
        following = self._following(number)
        if not 0 <= following < len(self._stages):
            return
        stage = self._stages[following]
        if following < number:  # forward has shown which experts backward needs
            stage.fetch(self._busy.get(following, ()))
        else:
            stage.fetch(range(stage.experts) if is_crowded else ())


class PagedStack(Lent):
    """A mapped stack, which tells its pager which experts have tokens."""

    def __init__(self, pager: Pager, block: int, weight: HostWeight) -> None:
        self.shape = weight.form.weight_shape
        self.device = torch.device("cpu")
        self._pager = pager
        self._block = block
        self._matrix = weight.matrix

    @contextmanager
    def borrow(self, busy: Tensor | None, slots: int = 0) -> Iterator[Matrix]:
        self._pager.use_experts(self._block, busy)
        yield self._matrix
