"""Times a layer with paths at several budgets, against one whose tokens all take `expert`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_train.analysis.budget import set_budget
from moe_train.config.batching import AUTO_MICRO_BATCH_TOKENS
from moe_train.config.loader import load_config
from moe_train.models.builder import build_model
from moe_train.routing.context import Tokens
from moe_train_kernels.bench import SHAPES, Shape, Timing, bench_device, saved_bytes, summarise
from moe_train_kernels.machine import keep_freed_memory, peak_flops, seconds

_CONTESTANTS: dict[str, dict[str, Any]] = {
    "force: expert": {"enabled": True, "force": "expert"},
    **{f"budget {budget}": {"enabled": True, "budget": budget} for budget in (0.5, 0.75, 1.25)},
    "without paths": {},
}


def bench_paths(names: Sequence[str] | None, rounds: int) -> Iterator[Timing]:
    """Time the norm, the routers and the paths, forward and backward, with a run's allocator."""
    device, _ = bench_device()
    keep_freed_memory()
    for name in names or (["coarse", "fine", "finer"] if device.type == "cpu" else ["gpu"]):
        # A pass has a fixed cost, so the size of the micro-batch matters.
        for tokens in sorted({SHAPES[name].tokens, AUTO_MICRO_BATCH_TOKENS}):
            shape = SHAPES[name]._replace(tokens=tokens)
            yield from _bench_shape(f"{name}, {tokens:,} tokens", shape, rounds)


def _bench_shape(case: str, shape: Shape, rounds: int) -> Iterator[Timing]:
    device, dtype = bench_device()
    torch.manual_seed(0)
    stream, upstream = torch.randn(2, 1, shape.tokens, shape.width, device=device, dtype=dtype)
    layers = {name: _FeedForward(shape, paths, stream) for name, paths in _CONTESTANTS.items()}
    times: dict[str, list[float]] = {name: [] for name in layers}
    for round_ in range(rounds + 1):
        for name in layers if round_ % 2 else reversed(layers):
            elapsed = seconds(partial(layers[name].run, upstream), device)
            if round_ > 0:  # the first warms up
                times[name].append(elapsed)
    memory = {name: saved_bytes(layer.block, layer.forward) for name, layer in layers.items()}
    flops = 18 * shape.tokens * shape.top_k * shape.width * shape.inner
    for timing in summarise(case, times, memory, flops / peak_flops(device, dtype)):
        cost = _CONTESTANTS[timing.contestant].get("budget", 1)
        yield timing._replace(share_of_peak=timing.share_of_peak * cost)


class _FeedForward:
    """The feed-forward half of a block, with its input."""

    def __init__(self, shape: Shape, paths: dict[str, Any], stream: Tensor) -> None:
        moe = {"experts": shape.experts, "top_k": shape.top_k, "expert_size": shape.inner}
        sizes = {"hidden_size": shape.width, "layers": 1, "moe": moe, "paths": paths}
        model = build_model(load_config({"model": sizes}), vocab_size=2)
        self.block = model.model.layers[0].to(stream)
        self._stream = stream.clone().requires_grad_()
        positions = torch.arange(shape.tokens, device=stream.device)[None]
        self._tokens = Tokens.of(positions, positions, positions >= 0)
        if "budget" in paths:
            set_budget([self.block.mlp.path_router], self._mean_cost, paths["budget"])

    def forward(self) -> Tensor:
        norm = self.block.post_attention_layernorm
        output: Tensor = self.block.mlp(self._stream, norm, self._tokens)
        return output

    def run(self, upstream: Tensor) -> None:
        torch.autograd.grad(self.forward(), [self._stream, *self.block.mlp.parameters()], upstream)

    @torch.no_grad()
    def _mean_cost(self) -> float:
        router = self.block.mlp.path_router
        chosen = router(self.block.post_attention_layernorm(self._stream[0]), self._tokens).indices
        return float(torch.tensor(router.costs)[chosen.cpu()].mean())
