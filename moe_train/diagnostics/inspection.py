"""A close look at the model in its first steps, as lines to print."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.models.moe.routed_layer import (
    moe_layers,
    numbered_layers,
    recording,
    routing_context,
)
from moe_train.models.readout import valid_logits
from moe_train.records import Batch, RoutingStats, StepResult

_EXPERTS_SHOWN = _LAYERS_SHOWN = 4
_TOKENS_INSPECTED = 32  # so that the pass costs little beside a step
# Healthy early logits spread by about init_std * sqrt(hidden_size), which is 0.1 to 2.
_FLAT_SPREAD = 1e-3
_WIDE_SPREAD = 10.0
_FAR_MEAN = 10.0
_EXTREME = 50.0


class Spread(NamedTuple):
    mean: float
    std: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"mean {self.mean:.3g}  std {self.std:.3g}  range {self.low:.3g} to {self.high:.3g}"


class Inspection(NamedTuple):
    logits: dict[str, Spread]  # of the output and of the routers
    router_norms: dict[int, float]  # by block, of the routers that train


@contextmanager
def inspecting(model: nn.Module) -> Iterator[Inspection]:
    """Surround a forward pass, after which the inspection has what the routers show."""
    layers = numbered_layers(model)
    squares = {}
    found = Inspection({}, {})

    def measure(owner: nn.Module, _: object) -> None:
        weights = owner.parameters(recurse=False)  # whole only while their module runs
        squares[owner] = sum(weight.detach().float().square().sum().item() for weight in weights)

    owners = {
        block: [module for router in layer.router_modules for module in router.modules()]
        for block, layer in layers.items()
        if any(p.requires_grad for router in layer.router_modules for p in router.parameters())
    }
    with recording(list(layers.values())) as contexts, ExitStack() as hooks:
        for owner in chain(*owners.values()):
            hooks.enter_context(owner.register_forward_pre_hook(measure))
        yield found
    if decisions := [decision for context in contexts for decision in context.decisions.values()]:
        found.logits["router"] = spread_of(d.record.logits[d.tokens.valid] for d in decisions)
    for block, modules in owners.items():
        if measured := [squares[module] for module in modules if module in squares]:
            found.router_norms[block] = math.sqrt(sum(measured))


def opening_of(batch: Batch, at_least: int = 0) -> Batch:
    """Cut a batch to the first tokens of its sequences, which are all that `inspect` needs."""
    start = int(batch.valid.any(0).int().argmax())  # after any padding on the left
    return batch.at_positions(slice(start, start + max(_TOKENS_INSPECTED, at_least)))


def inspect(model: PreTrainedModel, batch: Batch) -> Inspection:
    """Inspect a model on a batch, inside the engine's forward, where its weights are whole."""
    with routing_context(moe_layers(model), batch), inspecting(model) as found:
        found.logits["output"] = spread_of(valid_logits(model, batch))
    return found


def diagnostic_lines(result: StepResult, inspection: Inspection, is_trained: bool) -> Iterator[str]:
    """Yield a step's `[diag]` lines. A trained model may have logits of any finite size."""
    if norms := result.grad_norms or result.clipped_norms:
        shown = "  ".join(f"{name} {norm:.3g}" for name, norm in norms.items())
        yield f"{'' if result.grad_norms else 'clipped '}gradient norms: {shown}"
    if result.routing:
        if norms and result.routing.grad_norms.any():  # frozen experts have none
            yield f"largest expert gradients: {'  '.join(_largest_gradients(result.routing))}"
        if inspection.router_norms:
            yield f"router weight norms: {_router_norms(inspection.router_norms)}"
        for name, stats in (result.routing.groups or {"expert": result.routing}).items():
            even = ", ".join(f"{1 / n:.1%}" for n in dict.fromkeys(stats.experts.tolist()))
            yield f"{name} utilisation ({even} is even): {_utilisation(stats)}"
    for kind, spread in inspection.logits.items():
        yield f"{kind} logits: {spread}"
        if problem := logit_problem(spread, is_trained):
            yield f"WARNING: the {kind} logits {problem}"


def logit_problem(spread: Spread, is_trained: bool = False) -> str | None:
    if not all(map(math.isfinite, spread)):
        return "are not finite; lower optim.lr, or try train.precision=fp32"
    if is_trained:
        return None
    if spread.std > _WIDE_SPREAD or max(-spread.low, spread.high) > _EXTREME:
        return "are so large that the softmax saturates; lower optim.lr or model.init_std"
    if abs(spread.mean) > _FAR_MEAN:
        return "have drifted far from 0; lower optim.lr"
    if spread.std < _FLAT_SPREAD:
        return "are all but equal, so little signal gets through; raise model.init_std"
    return None


def spread_of(chunks: Iterable[Tensor]) -> Spread:
    parts = [
        torch.stack([torch.tensor(c.numel()).to(c), c.sum(), c.square().sum(), c.min(), c.max()])
        for c in (chunk.detach().double() for chunk in chunks if chunk.numel())
    ]
    count, total, squares, low, high = torch.stack(parts).T
    mean = total.sum() / count.sum()
    std = (squares.sum() / count.sum() - mean**2).clamp_min(0).sqrt()
    return Spread(mean.item(), std.item(), low.min().item(), high.max().item())


def _largest_gradients(stats: RoutingStats) -> Iterator[str]:
    norms = stats.grad_norms.flatten()
    for index in norms.topk(min(_EXPERTS_SHOWN, len(norms))).indices.tolist():
        place, expert = divmod(index, stats.grad_norms.shape[1])
        yield f"L{stats.layers[place]}.E{expert} {norms[index]:.3g}"


def _router_norms(norms: dict[int, float]) -> str:
    texts = {block: f"L{block} {norm:.3g}" for block, norm in norms.items()}
    return _by_layer(texts, norms, "largest")


def _utilisation(stats: RoutingStats) -> str:
    texts = {}
    busiest = {}
    for block, padded, size in zip(stats.layers, stats.counts, stats.experts, strict=True):
        counts = padded[:size]
        share = counts / counts.sum().clamp_min(1)
        idle = f" ({dead} idle)" if (dead := int((counts == 0).sum())) else ""
        texts[block] = f"L{block} {share.min():.1%}-{share.max():.1%}{idle}"
        busiest[block] = float(share.max() * size)
    return _by_layer(texts, busiest, "least even")


def _by_layer(texts: dict[int, str], sizes: dict[int, float], superlative: str) -> str:
    """Join the layers' texts. Of a deep model, only those with the largest sizes are shown."""
    if len(texts) <= _LAYERS_SHOWN:
        return "  ".join(texts.values())
    blocks = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_LAYERS_SHOWN]
    shown = "  ".join(texts[block] for block in blocks)
    return f"{shown}  (the {superlative} of {len(texts)} layers)"
