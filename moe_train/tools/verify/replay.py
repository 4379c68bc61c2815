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

from moe_train.models.hf.layer import TransformersLayer
from moe_train.routing.context import Tokens
from moe_train.routing.router import Router
from moe_train.routing.taps import TOP_K_CALLS, CallTap

# Gives the experts to use, from a call's name, its rule, its own choice, its scores and its tokens.
_Chooser = Callable[[str, Callable[[Tensor], Tensor], Tensor, Tensor, Tokens], Tensor]


class RouteReplay:
    """Records one rank's routes in one step, or replays the recorded ones."""

    def __init__(self, model: nn.Module, replay: Mapping[str, Tensor] | None = None) -> None:
        """`replay` holds what `recorded` was after one process took the step in one micro-batch."""
        self._model = model
        self._replay = replay
        self.recorded: dict[str, Tensor] = {}
        self._gaps: dict[tuple[str, int], float] = {}  # by call and token

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Take part in every router's choices meanwhile."""
        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if isinstance(module, Router):
                    choose = partial(self._choose, name, module.choose)
                    hooks.enter_context(module.choice_tap.hooked(choose))
                elif isinstance(module, TransformersLayer):
                    hooks.enter_context(_TopKTap(name, module, self._choose).inside())
            yield

    def gaps(self) -> list[float]:
        """Return, for each flipped token, how far its scores were from those of the one process."""
        return list(self._gaps.values())

    def _choose(
        self,
        name: str,
        rule: Callable[[Tensor], Tensor],
        chosen: Tensor,
        scores: Tensor,
        tokens: Tokens,
    ) -> Tensor:
        """Return the experts to use, in place of those that `rule` has chosen from the scores."""
        call = f"routes/{name}/{tokens.depth}"
        numbers = tokens.numbers()
        if self._replay is None:
            fields = {"numbers": numbers, "scores": scores, "indices": chosen}
            if tokens.copies:  # another split of the batch may compute other copies of a token
                fields = {field: values[tokens.copies.sources] for field, values in fields.items()}
                fields["numbers"] = tokens.copies.tokens.numbers()
            for field, values in fields.items():
                self.recorded[f"{call}/{field}"] = values.clone().contiguous()
            return chosen
        if not len(chosen):  # a pass that one process had no need to make
            return chosen

        device = chosen.device
        places = torch.searchsorted(self._replay[f"{call}/numbers"].to(device), numbers)
        recorded_scores = self._replay[f"{call}/scores"].to(device)[places]
        recorded_choice = self._replay[f"{call}/indices"].to(device)[places]
        gaps = _score_gaps(scores, recorded_scores)
        # Rounding explains nothing if the very same scores give another choice here.
        gaps[_differ(rule(recorded_scores), recorded_choice)] = math.inf
        flipped = _differ(chosen, recorded_choice) & tokens.valid
        for number, gap in zip(numbers[flipped].tolist(), gaps[flipped].tolist(), strict=True):
            self._gaps[call, number] = gap
        return recorded_choice


class _TopKTap(CallTap):
    """Takes part in each `topk` over tokens that a transformers MoE block calls."""

    def __init__(self, name: str, layer: TransformersLayer, choose: _Chooser) -> None:
        super().__init__(layer.block)
        self._name = name
        self._layer = layer
        self._choose = choose

    def around(self, forward: Callable[[], Any]) -> Any:
        self._calls = count()
        self._has_seen_scores = False
        return super().around(forward)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if getattr(function, "__name__", "") in ("softmax", "sigmoid"):
            self._has_seen_scores = True
        tokens = self._layer.tokens
        if function not in TOP_K_CALLS or tokens is None:
            return result
        scores = args[0]
        chosen = result.indices
        token_shape = chosen.shape[:-1]
        if scores.shape[:-1] != token_shape or token_shape.numel() != len(tokens.valid):
            return result  # such as the merit of a group of experts, where only the values count

        def rule(other_scores: Tensor) -> Tensor:
            indices: Tensor = function(other_scores.view_as(scores), *args[1:], **kwargs).indices
            return indices.flatten(0, -2)

        # Some choose by their logits, but what rounding explains is stated in scores.
        compared = scores.detach()
        if not self._has_seen_scores:
            compared = compared.float().softmax(-1)
        name = f"{self._name}.{next(self._calls)}"
        indices = self._choose(name, rule, chosen.flatten(0, -2), compared.flatten(0, -2), tokens)
        indices = indices.view_as(chosen)
        return type(result)((scores.gather(-1, indices), indices))


def _score_gaps(scores: Tensor, recorded: Tensor) -> Tensor:
    """Return each token's largest difference in a score, relative to its largest if that is > 1."""
    scores = scores.float().nan_to_num(neginf=0)  # a barred expert's is minus infinity
    recorded = recorded.float().nan_to_num(neginf=0)
    return (scores - recorded).abs().amax(1) / recorded.abs().amax(1).clamp_min(1)


def _differ(first: Tensor, second: Tensor) -> Tensor:
    """Return, for each token, whether two choices of experts differ in more than their order."""
    return (first.sort().values != second.sort().values).any(1)
