"""A routed layer in which each token takes a path, and does only that path's work."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_train.config.routing import PASSES, MoEConfig, PathsConfig
from moe_train.models.moe.experts import SwiGLUExperts
from moe_train.models.moe.layer import MoELayer
from moe_train.routing.context import PATHS, Tokens
from moe_train.routing.paths import PathRouter
from moe_train.routing.router import Router
from moe_train_kernels.destinations import Passes


class StandardPath(SwiGLUExperts):
    """A small dense MLP, held as a lone expert to run on the fused op."""

    def __init__(self, hidden_size: int, inner_size: int) -> None:
        super().__init__(1, hidden_size, inner_size)

    def forward(self, hidden: Tensor) -> Tensor:  # type: ignore[override]
        ones = hidden.new_ones(len(hidden), 1)
        return super().forward(hidden, torch.zeros_like(ones, dtype=torch.int64), ones)


class PathLayer(MoELayer):
    path_router: PathRouter

    def __init__(
        self, hidden_size: int, config: MoEConfig, paths: PathsConfig, init_std: float
    ) -> None:
        super().__init__(hidden_size, config)
        self.paths = paths
        self.init_std = init_std
        self.path_router = self._new_path_router()
        size = paths.standard_size(config)
        self.standard = StandardPath(hidden_size, size) if "standard" in paths.choices else None

    def new_routers(self) -> dict[str, Router]:
        return {**super().new_routers(), "path_router": self._new_path_router()}

    @property
    def most_passes(self) -> int:
        return max(1, PASSES[self.paths.force or self.paths.choices[-1]])

    def _new_path_router(self) -> PathRouter:
        costs = self.paths.costs(self.config)
        return PathRouter(self.hidden_size, self.paths, costs, self.init_std)

    @torch.compiler.disable  # every size depends on the routes
    def forward(self, stream: Tensor, norm: nn.Module, tokens: Tokens) -> Tensor:
        """Return what to add to the residual stream, [R, L, d].

        Every rank runs every module equally often, if need be on no token at all. Ranks that
        skipped different ones would gather and reduce the wrong tensors together.
        """
        flat = stream.flatten(0, 1)
        choices = self.paths.choices
        hidden = norm(flat)
        _, record, taken = self.decide(PATHS, self.path_router, hidden, tokens)
        path = taken[:, 0]
        depths = path.new_tensor([*(PASSES[name] for name in choices), 0])[path]
        index = depths.nonzero()[:, 0]
        light = (path == (choices.index("standard") if self.standard else -1)).nonzero()[:, 0]
        working = torch.cat([index, light])
        inputs, light_inputs = hidden.index_select(0, working).split([len(index), len(light)])

        passes = Passes()
        places = [index]
        parts = [self.mix(inputs, tokens.take(index, 0), passes)]
        running = flat
        for depth in range(1, self.most_passes):
            going_on = (depths[index] > depth).nonzero()[:, 0]
            if not len(going_on) and not (dist.is_initialized() and dist.get_world_size() > 1):
                break
            index = index[going_on]
            running = running.index_select(0, index if depth == 1 else going_on)
            running = running + parts[-1].index_select(0, going_on)
            places.append(index)
            parts.append(self.mix(norm(running), tokens.take(index, depth), passes))
        if self.standard:
            places.append(light)
            parts.append(self.standard(light_inputs))
        output: Tensor = _Combine.apply(record.weights, places, *parts)
        return output.view_as(stream)


class _Combine(torch.autograd.Function):
    """Sums each token's parts, as if times a weight [T, 1] that is known to be 1."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, places: list[Tensor], *parts: Tensor) -> Tensor:
        output = parts[0].new_zeros(len(weights), parts[0].shape[1])
        for index, part in zip(places, parts, strict=True):
            output.index_add_(0, index, part)
        ctx.places = places
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_weights = (grad * ctx.saved_tensors[0]).sum(1, keepdim=True, dtype=torch.float32)
        return grad_weights, None, *(grad.index_select(0, index) for index in ctx.places)
