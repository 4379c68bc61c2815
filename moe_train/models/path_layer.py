"""A routed layer in which each token takes a path, and does only that path's work."""

import torch
from torch import Tensor, nn

from moe_train.config.routing import PASSES, MoEConfig, PathsConfig
from moe_train.models.moe_layer import MoELayer, SwiGLU
from moe_train.routing.context import PATHS, Tokens
from moe_train.routing.paths import PathRouter
from moe_train.routing.router import Router


class StandardPath(SwiGLU):
    """Its own class, since it counts as `mlp` and not as shared experts."""


class PathLayer(MoELayer):
    def __init__(
        self, block: int, hidden_size: int, config: MoEConfig, paths: PathsConfig, init_std: float
    ) -> None:
        super().__init__(block, hidden_size, config)
        self.paths, self.init_std = paths, init_std
        self.path_router = self._new_path_router()
        size = paths.standard_size(config)
        self.standard = StandardPath(hidden_size, size) if "standard" in paths.choices else None

    def new_routers(self) -> dict[str, Router]:
        return {**super().new_routers(), "path_router": self._new_path_router()}

    def _new_path_router(self) -> PathRouter:
        costs = self.paths.costs(self.config)
        return PathRouter(self.hidden_size, self.paths, costs, self.init_std)

    @torch.compiler.disable  # every size depends on the routes
    def forward(self, stream: Tensor, norm: nn.Module, tokens: Tokens) -> Tensor:
        """Every module runs as often on every rank, if need be on no token at all.

        Ranks that skipped different modules would reduce the wrong gradients together.
        """
        flat, choices = stream.flatten(0, 1), self.paths.choices
        hidden = norm(flat)
        _, record, taken = self.decide(PATHS, self.path_router, hidden, tokens)
        path = taken[:, 0]
        passes = path.new_tensor([*(PASSES[name] for name in choices), 0])[path]

        index = passes.nonzero()[:, 0]
        places, parts = [index], [self.mix(hidden.index_select(0, index), tokens.take(index, 0))]
        running = flat
        for depth in range(1, PASSES[self.paths.force or choices[-1]]):
            going_on = (passes[index] > depth).nonzero()[:, 0]
            index = index[going_on]
            running = running.index_select(0, index if depth == 1 else going_on)
            running = running + parts[-1].index_select(0, going_on)
            places.append(index)
            parts.append(self.mix(norm(running), tokens.take(index, depth)))
        if self.standard is not None:
            places.append((path == choices.index("standard")).nonzero()[:, 0])
            parts.append(self.standard(hidden.index_select(0, places[-1])))

        output = torch.zeros_like(flat)
        for index, part in zip(places, parts, strict=True):
            output.index_add_(0, index, (part * record.weights[index]).to(output.dtype))
        return output.view_as(stream)


def path_routers(model: nn.Module) -> list[PathRouter]:
    return [module for module in model.modules() if isinstance(module, PathRouter)]
