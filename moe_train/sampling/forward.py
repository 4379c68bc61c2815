"""Calls a model's own forward, for the logits of the next token."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from moe_train.models.hf.wrappers import causal_lm_of
from moe_train.models.route_reader import Choices, RouteReader


class Output(NamedTuple):
    logits: Tensor  # [R, V], of the last position
    cache: Cache | None  # None from a model that keeps none
    routes: Choices | None  # [R, L, MoE layers, K]

    def of_rows(self, rows: Tensor) -> "Output":
        routes = self.routes and Choices(*(tensor[rows] for tensor in self.routes))
        return Output(self.logits[rows], None, routes)


class Forward:
    def __init__(self, model: PreTrainedModel, device: torch.device, reads_routes: bool) -> None:
        self.model = model
        self.device = device
        self.config = model.config.get_text_config()
        self._reader = RouteReader(model) if reads_routes else None
        parameters = inspect.signature(type(causal_lm_of(model)).forward).parameters
        self.takes_positions = "position_ids" in parameters
        # Code that comes with a model may still have the older name.
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._options: dict[str, Any] = {"use_cache": True, "return_dict": True}
        if "logits_to_keep" in parameters:
            self._options["logits_to_keep"] = 1
        if getattr(self.config, "output_router_logits", False):
            self._options["output_router_logits"] = False

    def __call__(
        self, ids: Tensor, positions: Tensor, cache: Cache | None = None, **inputs: Any
    ) -> Output:
        """Read ids [R, L] at their positions, after what the cache holds, and add them to it."""
        if self.takes_positions:
            inputs["position_ids"] = positions
        if cache is not None:
            inputs[self._cache_name] = cache
        call = partial(self.model, input_ids=ids, **inputs, **self._options)
        output, routes = self._reader.read(call) if self._reader else (call(), None)
        routes = routes and Choices(*(tensor.unflatten(0, ids.shape) for tensor in routes))
        cache = output.get(self._cache_name)
        if cache is None:  # any state is in its modules then, where sequences would share it
            self._options["use_cache"] = False
        return Output(output.logits[:, -1], cache, routes)

    def on_filler(self, length: int, start: int = 0, cache: Cache | None = None) -> Output:
        """Read one sequence of tokens that mean nothing."""
        positions = torch.arange(start, start + length, device=self.device)[None]
        return self(torch.zeros_like(positions), positions, cache)


def upload(numbers: list[Any], device: torch.device) -> Tensor:
    """Return whole numbers as a tensor on the device, without waiting for it."""
    on_host = torch.tensor(numbers, dtype=torch.int64, pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)
