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
    """The norm, the routers and the paths, forward and backward, with the allocator of a run."""
    device, dtype = bench_device()
    keep_freed_memory()
    names = names or (["coarse", "fine", "finer"] if device.type == "cpu" else ["gpu"])
    # A pass has a fixed cost, so the size of the micro-batch matters.
    cases = {
        f"{name}, {tokens:,} tokens": SHAPES[name]._replace(tokens=tokens)
        for name in names
        for tokens in sorted({SHAPES[name].tokens, AUTO_MICRO_BATCH_TOKENS})
    }
    for name, shape in cases.items():
        torch.manual_seed(0)
        stream, upstream = torch.randn(2, 1, shape.tokens, shape.width, device=device, dtype=dtype)
        slots = {label: _Slot(shape, paths, stream) for label, paths in _CONTESTANTS.items()}
        times: dict[str, list[float]] = {label: [] for label in slots}
        for round_ in range(rounds + 1):
            for label in list(slots)[:: 1 if round_ % 2 else -1]:
                times[label].append(seconds(partial(slots[label].run, upstream), device))
        flops = 18 * shape.tokens * shape.top_k * shape.width * shape.inner
        at_peak = flops / peak_flops(device, dtype)
        memory = {label: saved_bytes(slot.block, slot.forward) for label, slot in slots.items()}
        for timing in summarise(name, {k: own[1:] for k, own in times.items()}, memory, at_peak):
            cost = _CONTESTANTS[timing.contestant].get("budget", 1)
            yield timing._replace(share_of_peak=timing.share_of_peak * cost)


class _Slot:
    """The feed-forward half of a block."""

    def __init__(self, shape: Shape, paths: dict[str, Any], stream: Tensor) -> None:
        moe = {"experts": shape.experts, "top_k": shape.top_k, "expert_size": shape.inner}
        sizes = {"hidden_size": shape.width, "layers": 1, "moe": moe, "paths": paths}
        block = build_model(load_config({"model": sizes}), vocab_size=2).model.layers[0]
        self.block, self._stream = block.to(stream), stream.clone().requires_grad_()
        positions = torch.arange(shape.tokens, device=stream.device)[None]
        self._tokens = Tokens.of(positions, positions, positions >= 0)
        if "budget" in paths:
            set_budget([block.mlp.path_router], self._mean_cost, paths["budget"])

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
