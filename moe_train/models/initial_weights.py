"""Fills shards of a model's tensors: with given values, or with ones that follow from the seed.

Either way a rank reads or draws only its own part, a bounded piece at a time.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import cast

import torch
from torch import Tensor, nn

from moe_train.config.schema import Config
from moe_train.errors import UserError
from moe_train.models.components import dissect
from moe_train.models.held_weights import encodings
from moe_train.models.hf.layer import TransformersRouter
from moe_train.models.moe.experts import Experts, is_adapter_tensor
from moe_train.models.moe.layer import MoELayer
from moe_train.models.moe.selected import SelectedExperts, is_selected
from moe_train.records import LazyTensor, Shard
from moe_train.routing.connections import Connector
from moe_train.routing.router import Router
from moe_train.seeds import derive_seed
from moe_train_kernels.encoder import quantize
from moe_train_kernels.formats import Encoding

# Each block of this many elements has its own seed, so a rank can draw its part of a tensor alone.
_SEEDED_BLOCK = 2**18
_READ_AT_ONCE = 2**22  # elements of a lazy tensor

# Gives a whole tensor by its plain name, as the model holds it, or None to leave it to the seed.
GivenValues = Callable[[str], Tensor | LazyTensor | None]


def plain_name(name: str) -> str:
    """Return a weight's name in the model without LoRA. A factor's name stays as it is."""
    return name if is_adapter_tensor(name) else name.replace(".base_layer", "")


def whole_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Shard]:
    """Yield each named tensor as one shard."""
    for name, tensor in tensors:
        yield Shard(name, tuple(tensor.shape), 0, tensor.detach().view(-1))


def saved_buffers(model: nn.Module) -> list[Shard]:
    """Return the controllers' state and the model's persistent buffers. Every rank has them all."""
    return [
        shard
        for prefix, module in model.named_modules()
        for shard in whole_shards(module.named_buffers(prefix, recurse=False))
        if isinstance(module, Router)
        or shard.name.rpartition(".")[2] not in module._non_persistent_buffers_set
    ]


def initialize(
    model: nn.Module, shards: Iterable[Shard], config: Config, given: GivenValues = lambda _: None
) -> None:
    """Fill the shards and the model's buffers with the given values, or else from the seed."""
    seed = config.run.seed
    constructed = _router_state(model, seed) | _declared_values(model, Connector)
    declared_stacks = _declared_values(model, Experts)
    scales = {
        plain_name(name): config.model.init_scale.get(component, 1)
        for name, component in dissect(model).components.items()
    }
    quantized = {plain_name(name): encoding for name, encoding in encodings(model).items()}

    def draw(shard: Shard) -> None:
        name, shape, start, values = shard
        if name in constructed:
            fill_from(shard, constructed[name])
        elif is_selected(name):
            fill_from(shard, _selected_rows(model, shard, draw))
        elif ".lora_B" in name:
            values.zero_()
        elif ".lora_A" in name:
            fill_randomly(shard, seed, (3 * shape[-1]) ** -0.5)  # the variance that peft gives it
        elif name in declared_stacks:
            values.copy_(declared_stacks[name].expand(shape).flatten()[start : start + len(values)])
        elif len(shape) == 1:
            values.fill_(1)
        else:
            fill_randomly(shard, seed, config.model.init_std * scales.get(name, 1))

    for shard in chain(shards, saved_buffers(model)):  # one at a time, so that progress can show
        shard = shard._replace(name=plain_name(shard.name))
        if (whole := given(shard.name)) is not None:
            fill_from(shard, whole)
        elif shard.name in quantized:
            fill_from(shard, _drawn_and_encoded(shard, quantized[shard.name], draw))
        else:
            draw(shard)


def _drawn_and_encoded(shard: Shard, encoding: Encoding, draw: Callable[[Shard], None]) -> Tensor:
    """Return the held rows of a weight that starts at random, and is quantised."""
    weight = torch.empty(encoding.full_shape(shard.shape))
    draw(Shard(shard.name, tuple(weight.shape), 0, weight.view(-1)))
    return quantize(weight, encoding.format).rows


def _selected_rows(model: nn.Module, shard: Shard, draw: Callable[[Shard], None]) -> Tensor:
    """Return a tensor of selected experts, which are drawn as their rows of the whole stack are."""
    path, _, name = shard.name.rpartition(".")
    selected = cast(SelectedExperts, model.get_submodule(path))
    if name == "numbers":
        return torch.tensor(selected.among)
    stack = f"{path.rpartition('.')[0]}.{name}"
    stack_shape = len(selected.places) - 1, *shard.shape[1:]
    rows = torch.empty(shard.shape)
    for number, row in zip(selected.among, rows, strict=True):
        draw(Shard(stack, stack_shape, number * row.numel(), row.view(-1)))
    return rows


def fill_from(shard: Shard, whole: Tensor | LazyTensor) -> None:
    """Copy a shard's part of a whole tensor into it. Both have numbers, or the same encoding."""
    start, values = shard.start, shard.values
    if tuple(whole.shape) != tuple(shard.shape):
        raise UserError(
            f"the model needs {shard.name} as {list(shard.shape)}, but it is stored as "
            f"{list(whole.shape)}"
        )
    for offset, piece in _pieces(shard, whole):
        overlap = piece.flatten()[max(0, start - offset) : start + len(values) - offset]
        values[max(0, offset - start) :][: len(overlap)] = overlap


def _pieces(shard: Shard, whole: Tensor | LazyTensor) -> Iterator[tuple[int, Tensor]]:
    """Yield the rows that cover a shard, each piece with its offset in the flattened parameter."""
    if isinstance(whole, Tensor):
        yield 0, whole
        return
    if not len(shard.values):
        return
    width = math.prod(shard.shape[1:])
    count = rows_at_once(whole.shape)
    stop = math.ceil((shard.start + len(shard.values)) / width)
    for row in range(shard.start // width, stop, count):
        yield row * width, whole.read(slice(row, min(row + count, stop)))


def rows_at_once(shape: tuple[int, ...]) -> int:
    """Return how many rows of a tensor make a piece that is small enough to read in one go."""
    return max(1, _READ_AT_ONCE // math.prod(shape[1:]))


def _router_state(model: nn.Module, seed: int) -> dict[str, Tensor]:
    """Return what the routers' constructors give their buffers and parameters, but `weight`."""
    routers: dict[str, Router] = {}
    for prefix, module in model.named_modules():
        if isinstance(module, MoELayer):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(derive_seed(seed, prefix))
                for name, router in module.new_routers().items():
                    routers[f"{prefix}.{name}"] = router
        elif isinstance(module, TransformersRouter):
            routers[prefix] = module
    return {
        f"{prefix}.{name}": tensor.detach()
        for prefix, router in routers.items()
        for name, tensor in [*router.named_buffers(), *router.named_parameters()]
        if name != "weight"
    }


def _declared_values(model: nn.Module, kind: type[Connector | Experts]) -> dict[str, Tensor]:
    return {
        plain_name(f"{prefix}.{name}"): tensor
        for prefix, module in model.named_modules()
        if isinstance(module, kind)
        for name, tensor in module.initial_values().items()
    }


def fill_randomly(shard: Shard, seed: int, std: float) -> None:
    """Draw a shard from a normal distribution, as the seed and the tensor's name decide."""
    name, shape, start, values = shard
    stop = start + len(values)
    for first in range(start - start % _SEEDED_BLOCK, stop, _SEEDED_BLOCK):
        generator = torch.Generator().manual_seed(derive_seed(seed, name, first))
        noise = torch.randn(min(_SEEDED_BLOCK, math.prod(shape) - first), generator=generator)
        low = max(first, start)
        high = min(first + len(noise), stop)
        values[low - start : high - start] = noise[low - first : high - first] * std
