"""DeepSpeed as other people use it, for `bench` to compare against."""

from typing import Any

import deepspeed
import torch
from deepspeed.moe.layer import MoE
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_train.engines.zero import private
from moe_train.models.moe.layer import SwiGLU
from moe_train_kernels.bench import Shape


class DeepSpeedLayer(nn.Module):
    """DeepSpeed's own MoE layer, dropless, with SwiGLU experts. It needs a process group."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        private.prepare_start()
        expert = SwiGLU(shape.width, shape.inner)
        self.layer = MoE(shape.width, expert, shape.experts, k=shape.top_k, drop_tokens=False)
        private.expert_groups(1)
        self.layer.set_deepspeed_parallelism()

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.layer(hidden)[0]
        return output


def stock_engine(model: torch.nn.Module, optimizer: Optimizer, settings: dict[str, Any]) -> Any:
    private.prepare_start()
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
