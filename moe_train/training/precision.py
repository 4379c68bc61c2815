"""Mixed precision: which dtype to compute in, and fp16's loss scale."""

from dataclasses import dataclass

import torch

from moe_train.config.fields import Precision
from moe_train.config.schema import Config
from moe_train.config.training import TrainConfig
from moe_train.records import DTYPES
from moe_train_kernels.machine import multiplies_bf16


def best_precision(device: torch.device, stored: Precision | None = None) -> Precision:
    """Return what `train.precision=auto` means for weights that are stored as `stored`."""
    if device.type == "cuda" or stored in ("bf16", "fp16"):
        return fastest_precision(device)
    return "fp32"


def fastest_precision(device: torch.device) -> Precision:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if multiplies_bf16() else "fp32"


def settle_precision(config: Config, device: torch.device) -> None:
    """Replace a `train.precision` of `auto` or `fastest` in the config by the device's."""
    if config.train.precision == "auto":
        config.train.precision = best_precision(device, config.model.dtype)
    elif config.train.precision == "fastest":
        config.train.precision = fastest_precision(device)


def precision_at(train: TrainConfig, step: int) -> Precision:
    """Return a step's precision, which is fp32 during a warm-up. The config's is settled."""
    assert train.precision != "auto"
    assert train.precision != "fastest"
    return "fp32" if step <= train.fp32_warmup_steps else train.precision


def autocast(
    precision: Precision | None, weights: torch.dtype, device: torch.device
) -> torch.autocast:
    """Return a context that computes in `precision`. None means the weights' own dtype."""
    dtype = weights if precision is None else DTYPES[precision]
    if dtype != weights and weights != torch.float32:
        raise ValueError(f"precision {precision} needs fp32 weights, but the model's are {weights}")
    enabled = dtype != weights
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache_enabled=False)


@dataclass
class LossScale:
    """Keeps fp16 gradients in range: halves on an overflow, doubles after a run of good steps."""

    scale: float = 2.0**16
    growth_interval: int = 1000
    good_steps: int = 0

    def update(self, finite: bool) -> None:
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.scale = max(1.0, self.scale / 2)
        elif self.good_steps >= self.growth_interval:
            self.scale *= 2
            self.good_steps = 0
