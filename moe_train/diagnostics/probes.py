"""Runs rows through a model, and keeps chosen modules' outputs and every routing decision."""

from collections.abc import Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.config.diagnostics import DynamicsConfig
from moe_train.errors import UserError
from moe_train.models.architectures import architecture_of
from moe_train.models.components import blocks_of, dissect
from moe_train.models.counts import size_of
from moe_train.models.moe.routed_layer import moe_layers, numbered_layers, routing_context
from moe_train.models.mtp.predictions import predictions
from moe_train.records import Batch
from moe_train.routing.connections import Connector
from moe_train.routing.context import PATHS

CONNECTIONS = "connections/"
_DEFAULT_WEIGHTS = 2**22  # at most, since these are saved at every checkpoint and never pruned


def choose_modules(model: PreTrainedModel, settings: DynamicsConfig) -> list[str]:
    modules = {name: m for name, m in model.named_modules() if size_of(m) and name}
    if not settings.enabled:
        return []
    if settings.modules is None and not architecture_of(model.config).trains_blocks:
        return []
    if settings.modules is None:
        return _default_modules(model, {module: name for name, module in modules.items()})
    chosen: dict[str, None] = {}
    for pattern in settings.modules:
        if not (found := [name for name in modules if fnmatchcase(f".{name}", f"*.{pattern}")]):
            block = blocks_of(model)[0]
            examples = [name for name, module in modules.items() if module in block.children()]
            raise UserError(
                f"dynamics.modules has {pattern}, which matches no module that has weights; the "
                f"first block has {', '.join(examples)}"
            )
        chosen |= dict.fromkeys(found)
    return list(chosen)


def _default_modules(model: PreTrainedModel, names: dict[nn.Module, str]) -> list[str]:
    components = dissect(model).components
    blocks = blocks_of(model)
    outputs = []
    feed_forward = []
    for block in dict.fromkeys([blocks[-1], blocks[(len(blocks) - 1) // 2]]):
        for child in filter(names.__contains__, block.children()):
            kinds = {components[name] for name, _ in child.named_parameters(names[child])}
            if "attention" in kinds:  # its output projection is the last part with a matrix
                parts = [m for m in child.children() if any(p.ndim > 1 for p in m.parameters())]
                outputs += parts[-1:]
            elif kinds & {"mlp", "experts"}:
                feed_forward.append(child)
    chosen = []
    room = _DEFAULT_WEIGHTS
    for module in outputs + feed_forward:
        if size_of(module) <= room:
            chosen.append(names[module])
            room -= size_of(module)
    return chosen


def route_key(block: int, group: int) -> str:
    return f"{block}/{'paths' if group == PATHS else group}"


def _note_connections(
    found: dict[str, Tensor], valid: Tensor, module: Connector, _: object, output: Tensor
) -> None:
    """Keep the sum of a connector's output over the tokens, as [1, ...]."""
    tokens = valid.sum(1) if module.by_row else valid.flatten()
    values = output.float() if module.by_row else output.float().flatten(0, 1)
    found[f"{CONNECTIONS}{module.label}"] = torch.tensordot(tokens.float()[None], values, 1)


def probe(model: PreTrainedModel, modules: Sequence[str], batch: Batch) -> dict[str, Tensor]:
    """Return a batch's activations and routes by key, on the CPU and without padding.

    A route's `tokens` are places among this batch's. Run it inside the engine's forward.
    """
    batch = batch.with_sharing(None)  # the hooks are to see every token
    valid = batch.valid.flatten()
    layers = moe_layers(model)
    outputs: dict[str, list[Tensor]] = {}

    def keep(name: str, _: nn.Module, __: object, output: Tensor | tuple[Tensor, ...]) -> None:
        first = output if isinstance(output, Tensor) else output[0]
        # A router's are its logits.
        values = torch.atleast_2d(getattr(output, "logits", first)).flatten(0, -2)
        outputs.setdefault(name, []).append(values[valid] if len(values) == len(valid) else values)

    with routing_context(layers, batch) as contexts, ExitStack() as hooks:
        for name in modules:
            module = model.get_submodule(name)
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        connections: dict[str, Tensor] = {}
        for module in model.modules():
            if isinstance(module, Connector):
                note = partial(_note_connections, connections, batch.valid)
                hooks.enter_context(module.register_forward_hook(note))
        predictions(model, batch)
    found = {f"activations/{name}": torch.cat(parts).float() for name, parts in outputs.items()}
    places = valid.cumsum(0).view_as(batch.valid) - 1
    for block, context in zip(numbered_layers(model), contexts, strict=True):
        for (group, depth), (tokens, record, taken) in context.decisions.items():
            key = f"routes/{route_key(block, group)}/{depth}"
            found[f"{key}/tokens"] = places[tokens.rows, tokens.columns][tokens.valid]
            found[f"{key}/indices"] = taken[tokens.valid].int()
            found[f"{key}/weights"] = record.weights[tokens.valid].float()
    found |= connections
    found["ids"] = batch.input_ids[batch.valid]
    found["positions"] = batch.position_ids[batch.valid]
    return {key: tensor.cpu() for key, tensor in found.items()}
