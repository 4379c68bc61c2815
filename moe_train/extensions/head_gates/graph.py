"""The trained part of a model with gated heads: what predicts its gates, and its input norm.

N heads in all, H to a layer. Head outputs are [R, H, L, d].
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, rms_norm

from moe_train.config.connections import ConnectionsConfig
from moe_train.extensions.head_gates.gates import Mode, gates_from
from moe_train.routing.connections import Connector
from moe_train.routing.taps import Tap

_EPS = 1e-6


class Gating(NamedTuple):
    mode: Mode = "soft"
    temperature: float | None = None  # by default that of the last step
    noise: Tensor | None = None  # [R, N, N]


class _Static(nn.Module):
    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(nodes, nodes))

    def forward(self, ids: Tensor) -> Tensor:
        return self.bias.float().repeat(len(ids), 1, 1)


class _FromText(nn.Module):
    def __init__(self, nodes: int, width: int, settings: ConnectionsConfig) -> None:
        super().__init__()
        self.shape = 2, nodes, settings.rank
        self.embed: Callable[[Tensor], Tensor]  # token ids -> [R, width]
        self.inner = nn.Linear(width, settings.predictor_size, bias=False)
        self.outer = nn.Linear(settings.predictor_size, 2 * nodes * settings.rank)

    def forward(self, ids: Tensor) -> Tensor:
        text = self.embed(ids)
        text = rms_norm(text, text.shape[-1:]).to(self.inner.weight.dtype)
        senders, receivers = self.outer(gelu(self.inner(text))).unflatten(1, self.shape).unbind(1)
        with torch.autocast(ids.device.type, enabled=False):
            logits: Tensor = senders.float() @ receivers.float().mT
        return logits


class _Norm(nn.Module):
    """With weights of its own for each of `heads`."""

    def __init__(self, width: int, heads: int = 1, centred: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(heads * width))
        self.bias = nn.Parameter(torch.empty(width)) if centred else None

    def forward(self, outputs: Tensor) -> Tensor:
        width = outputs.shape[-1]
        if self.bias is not None:
            return layer_norm(outputs, [width], eps=_EPS) * self.weight + self.bias
        return rms_norm(outputs, [width], eps=_EPS) * self.weight.view(-1, 1, width)


class HeadGraph(Connector):
    by_row = True
    label = "heads"
    temperature: Tensor  # [1] of the last step

    def __init__(
        self, layers: int, heads: int, width: int, encoder_width: int, settings: ConnectionsConfig
    ) -> None:
        super().__init__()
        self.settings = settings
        self.heads = heads
        self.nodes = layers * heads
        self.width = width
        self.predictor = (
            _FromText(self.nodes, encoder_width, settings)
            if settings.encoder_in_use
            else _Static(self.nodes)
        )
        self.logits_tap = Tap()
        norm = settings.input_norm
        self.sum_norm = _Norm(width, centred=norm == "ln_post") if norm.endswith("_post") else None
        senders = range(layers - 1 if norm == "rms_pre" else 0)
        self.source_norms = nn.ModuleList(_Norm(width, heads) for _ in senders)
        self.register_buffer("temperature", torch.tensor([settings.temperature[0]]))

    def initial_values(self) -> dict[str, Tensor]:
        values = {
            "temperature": torch.tensor([self.settings.temperature[0]]),
            "sum_norm.bias": torch.zeros(self.width),
        }
        # U and V are each 1 where the other is 0. With both near 0, neither would get a gradient.
        halves = torch.arange(self.settings.rank) % 2 == torch.arange(2)[:, None, None]
        values["predictor.outer.bias"] = halves.expand(-1, self.nodes, -1).float().flatten()
        return values | {"predictor.bias": torch.zeros(self.nodes, self.nodes)}

    def logits(self, ids: Tensor) -> Tensor:
        """Map ids [R, L] to logits [R, N, N]."""
        predicted: Tensor = self.predictor(ids[:, : self.settings.prefix])
        return self.logits_tap(predicted + self.settings.init_logit)

    def forward(self, ids: Tensor, gating: Gating) -> Tensor:
        """Return the gates, [R, N, N] in fp32."""
        logits = self.logits(ids) if gating.noise is None else self.logits(ids) + gating.noise
        temperature = gating.temperature or self.temperature.float()
        return gates_from(logits, self.heads, gating.mode, temperature, self.settings.cascade)

    def send(self, layer: int, outputs: Tensor) -> Tensor:
        sent: Tensor = (
            self.source_norms[layer](outputs) if layer < len(self.source_norms) else outputs
        )
        return sent

    def receive(self, gates: Tensor, sent: Sequence[Tensor], normed: bool) -> Tensor:
        """Return the gated sums for one layer's heads, into which `gates` [R, N, H] lead."""
        by_layer = gates.to(sent[0].dtype).split(self.heads, 1)
        with torch.autocast(gates.device.type, enabled=False):  # as exact as the residual stream
            total = by_layer[0].mT @ sent[0].flatten(2)
            # Layer by layer, since joining the outputs would keep a copy of them for each layer.
            for layer_gates, outputs in zip(by_layer[1:], sent[1:], strict=False):
                total.baddbmm_(layer_gates.mT, outputs.flatten(2))
        total = total.view_as(sent[0])
        if normed and self.settings.input_norm == "gate_mean":
            return total / gates.sum(1).clamp_min(_EPS).to(total.dtype)[..., None, None]
        summed: Tensor = self.sum_norm(total) if normed and self.sum_norm else total
        return summed
