"""The optimizers. Both work element by element, so any engine may flatten and shard them."""

from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from moe_train.config.schema import OptimConfig


def make_optimizer(optim: OptimConfig, model: nn.Module) -> Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": optim.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if optim.name == "sgd":
        return SGD(groups, optim.lr, momentum=optim.momentum)
    return AdamW(groups, optim.lr, optim.betas, optim.eps, fused=True)
