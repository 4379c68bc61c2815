"""Makes a layout route as one process did, and notes where it would have chosen otherwise.

A flipped near-tie would change everything downstream of it. Replayed, it changes nothing, so the
comparison stays strict and no real fault can hide behind a flip.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moe_train.models.hf.layer import TransformersLayer
from moe_train.routing.context import Tokens
from moe_train.routing.router import Router

_FIELDS = ("numbers", "scores", "indices")


class Routes:
    """One rank's routes in one step."""

    def __init__(self, model: nn.Module, replay: Mapping[str, Tensor] | None = None) -> None:
        """`replay` holds what `recorded` was after one process took the step in one micro-batch."""
        self._routers = {name: m for name, m in model.named_modules() if isinstance(m, Router)}
        self._stock = {
            name: m for name, m in model.named_modules() if isinstance(m, TransformersLayer)
        }
        self._model, self._replay = model, replay
        self.recorded: dict[str, Tensor] = {}
        self._gaps: dict[tuple[str, int], float] = {}  # by call and token

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, router in self._routers.items():
                choose = partial(self._choose, name, router.choose)
                stack.enter_context(router.choice_tap.hooked(choose))
            for name, layer in self._stock.items():
                block = self._model.get_submodule(name.rpartition(".")[0])
                mode = _TopKTap(name, layer, self._choose)
                stack.enter_context(block.register_forward_pre_hook(mode.start))
                stack.enter_context(block.register_forward_hook(mode.stop, always_call=True))
            yield

    def gaps(self) -> list[float]:
        """For each flipped token, how far its scores were from those of the one process."""
        return list(self._gaps.values())

    def _choose(
        self,
        name: str,
        rule: Callable[[Tensor], Tensor],
        own: Tensor,
        scores: Tensor,
        tokens: Tokens,
    ) -> Tensor:
        call, numbers = f"routes/{name}/{tokens.depth}", tokens.numbers()
        if self._replay is None:
            for field, values in zip(_FIELDS, (numbers, scores, own), strict=True):
                self.recorded[f"{call}/{field}"] = values.clone().contiguous()
            return own
        if not len(own):  # a pass that one process had no need to make
            return own
        all_numbers, *theirs = (self._replay[f"{call}/{f}"].to(own.device) for f in _FIELDS)
        places = torch.searchsorted(all_numbers, numbers)
        their_scores, given = (values[places] for values in theirs)
        here, there = (
            s.float().nan_to_num(neginf=0) for s in (scores, their_scores)
        )  # barred ones
        gaps = (here - there).abs().amax(1) / there.abs().amax(1).clamp_min(1)
        # Rounding explains nothing if the very same scores give another choice here.
        gaps[_differ(rule(their_scores), given)] = math.inf
        flipped = _differ(own, given) & tokens.valid
        for number, gap in zip(numbers[flipped].tolist(), gaps[flipped].tolist(), strict=True):
            self._gaps[call, number] = gap
        return given


class _TopKTap(TorchFunctionMode):
    """A transformers router has no tap. Its choices are its block's `topk`s for each token."""

    def __init__(self, name: str, layer: TransformersLayer, choose: Callable[..., Tensor]) -> None:
        super().__init__()
        self._name, self._layer, self._choose = name, layer, choose

    def start(self, *_: object) -> None:
        self._calls, self._has_scores = count(), False
        self.__enter__()

    def stop(self, *_: object) -> None:
        self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, tokens = func(*args, **kwargs or {}), self._layer.tokens
        self._has_scores |= getattr(func, "__name__", "") in ("softmax", "sigmoid")
        if func not in (torch.topk, Tensor.topk) or tokens is None:
            return result
        scores, own = args[0], result.indices
        if scores.shape[:-1] != own.shape[:-1] or own.shape[:-1].numel() != len(tokens.valid):
            return result  # such as the merit of a group of experts, where only the values count

        def rule(others: Tensor) -> Tensor:
            indices: Tensor = func(others.view_as(scores), *args[1:], **kwargs or {}).indices
            return indices.flatten(0, -2)

        # Some choose by their logits, but what rounding explains is stated in scores.
        compared = scores.detach() if self._has_scores else scores.detach().float().softmax(-1)
        by_token = own.flatten(0, -2), compared.flatten(0, -2)
        name = f"{self._name}.{next(self._calls)}"
        given = self._choose(name, rule, *by_token, tokens).view_as(own)
        return type(result)((scores.gather(-1, given), given))


def _differ(first: Tensor, second: Tensor) -> Tensor:
    return (first.sort().values != second.sort().values).any(1)
