"""Initial weights, which depend on the seed alone and can be drawn a part at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import cast

import torch
from torch import Tensor, nn

from moe_train.config.schema import Config
from moe_train.models.components import dissect
from moe_train.models.finetune.token_rows import TOKENS, is_rows
from moe_train.models.hf.layer import TransformersRouter
from moe_train.models.moe.experts import Experts, is_factor
from moe_train.models.moe.layer import MoELayer
from moe_train.models.moe.selected import SelectedExperts, is_selected
from moe_train.records import LazyTensor, Shard
from moe_train.routing.connections import Connector
from moe_train.routing.router import Router
from moe_train.seeds import derive_seed
from moe_train_kernels.quantization import is_quantized, quantize

# Each block of this many elements has its own seed, so a rank can draw its part of a tensor alone.
_SEEDED_BLOCK = 2**18
_READ_AT_ONCE = 2**24  # elements of a lazy tensor

# A whole tensor by its plain name, or None for a new one.
Source = Callable[[str], Tensor | LazyTensor | None]


def plain_name(name: str) -> str:
    """A weight's name in the model without LoRA. An adapter's own stays as it is."""
    return name if is_factor(name) else name.replace(".base_layer", "")


def whole_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Shard]:
    for name, tensor in tensors:
        yield Shard(name, tuple(tensor.shape), 0, tensor.detach().view(-1))


def saved_buffers(model: nn.Module) -> list[Shard]:
    """The controllers' state and the model's own, which are the same on every rank."""
    return [
        shard
        for prefix, module in model.named_modules()
        for shard in whole_shards(module.named_buffers(prefix, recurse=False))
        if isinstance(module, Router)
        or shard.name.rpartition(".")[2] not in module._non_persistent_buffers_set
    ]


def initialize(
    model: nn.Module, shards: Iterable[Shard], config: Config, source: Source = lambda _: None
) -> None:
    """Fill the buffers, and any parts of the parameters: from the source, or else anew."""
    new, seed = _router_state(model, config.run.seed), config.run.seed
    stacks = _declared_by(Experts, model)
    scales = {
        plain_name(name): config.model.init_scale.get(component, 1)
        for name, component in dissect(model).components.items()
    }

    def fill(shard: Shard) -> None:
        name, shape, start, values = shard
        if is_selected(name):
            fill_from(shard, _selected_rows(model, shard, fill))
        elif (whole := source(name)) is not None or (whole := new.get(name)) is not None:
            may_have_grown = shape and config.data.format != "events"
            fill_from(shard, with_new_rows(whole, shape[0]) if may_have_grown else whole)
        elif ".lora_B" in name or is_rows(name):
            values.zero_()
        elif ".lora_A" in name:
            fill_randomly(shard, seed, (3 * shape[-1]) ** -0.5)  # the variance that peft gives it
        elif name in stacks:
            values.copy_(stacks[name].expand(shape).flatten()[start : start + len(values)])
        elif len(shape) == 1:
            values.fill_(1)
        else:
            fill_randomly(shard, seed, config.model.init_std * scales.get(name, 1))

    for shard in chain(shards, saved_buffers(model)):  # one at a time, so that progress can show
        if not shard.name.endswith(f".{TOKENS}"):  # they were given as the model was built
            fill(shard._replace(name=plain_name(shard.name)))


def _selected_rows(model: nn.Module, shard: Shard, fill: Callable[[Shard], None]) -> Tensor:
    """Return a tensor of selected experts, which start as their rows of the whole stack do."""
    path, _, name = shard.name.rpartition(".")
    selected = cast(SelectedExperts, model.get_submodule(path))
    if name == "numbers":
        return torch.tensor(selected.among)
    stack = f"{path.rpartition('.')[0]}.{name}"
    stack_shape = len(selected.places) - 1, *shard.shape[1:]
    rows = torch.empty(shard.shape)
    for number, row in zip(selected.among, rows, strict=True):
        fill(Shard(stack, stack_shape, number * row.numel(), row.view(-1)))
    return rows


def rows_at(whole: Tensor | LazyTensor, numbers: Iterable[int]) -> Tensor:
    """Return those of its rows, without reading the others."""
    return torch.cat([_rows(whole, number, number + 1) for number in numbers])


def _rows(whole: Tensor | LazyTensor, start: int, stop: int) -> Tensor:
    return whole.read(slice(start, stop)) if isinstance(whole, LazyTensor) else whole[start:stop]


def with_new_rows(whole: Tensor | LazyTensor, rows: int) -> Tensor | LazyTensor:
    """Return the tensor with rows for a larger vocabulary, if it has fewer.

    They start as the mean row, which keeps a new token's logit amid the others'.
    """
    if (known := whole.shape[0]) >= rows:
        return whole
    first = _rows(whole, 0, 1)
    # A table of whole numbers, such as each token's experts, has no mean.
    new_row = mean_row(whole).to(first.dtype) if first.is_floating_point() else first[0]

    def read_grown(wanted: slice) -> Tensor:
        start, stop, _ = wanted.indices(rows)
        new_rows = new_row.expand(max(0, stop - max(start, known)), *new_row.shape)
        if start >= known:
            return new_rows
        return torch.cat([_rows(whole, start, min(stop, known)), new_rows])

    return LazyTensor((rows, *whole.shape[1:]), read_grown)


def mean_row(whole: Tensor | LazyTensor) -> Tensor:
    """Return it in fp64, so that every rank rounds it to the same values."""
    sums = [block.sum(0, dtype=torch.float64) for block in row_blocks(whole)]
    return torch.stack(sums).sum(0) / whole.shape[0]


def row_blocks(whole: Tensor | LazyTensor) -> Iterator[Tensor]:
    """Yield all of its rows, a bounded number at a time."""
    rows, count = whole.shape[0], max(1, _READ_AT_ONCE // math.prod(whole.shape[1:]))
    return (_rows(whole, first, min(first + count, rows)) for first in range(0, rows, count))


def fill_from(shard: Shard, whole: Tensor | LazyTensor) -> None:
    """Quantises the values, if the shard is quantised."""
    _, _, start, values = shard
    values.zero_()  # a new target column adds rows to the source's
    for offset, run in _runs(shard, whole):
        if is_quantized(values) and run.is_floating_point():
            run = quantize(run.to(values.device), values.dtype)
        part = run.flatten()[max(0, start - offset) : start + len(values) - offset]
        values[max(0, offset - start) :][: len(part)] = part


def _runs(shard: Shard, whole: Tensor | LazyTensor) -> Iterator[tuple[int, Tensor]]:
    """Those that cover the shard, each with its offset in the flattened parameter."""
    if isinstance(whole, Tensor):
        yield 0, whole
        return
    width = math.prod(shard.shape[1:])  # of a row as it is held, which may be quantised
    count = max(1, _READ_AT_ONCE // math.prod(whole.shape[1:]))
    stop = math.ceil((shard.start + len(shard.values)) / width)
    for row in range(shard.start // width, stop, count):
        yield row * width, whole.read(slice(row, min(row + count, stop)))


def _router_state(model: nn.Module, seed: int) -> dict[str, Tensor]:
    """What the routers' constructors give their buffers, and their parameters but `weight`."""
    routers: dict[str, Router] = {}
    for prefix, module in model.named_modules():
        if isinstance(module, MoELayer):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(derive_seed(seed, prefix))
                routers |= {f"{prefix}.{name}": r for name, r in module.new_routers().items()}
        elif isinstance(module, TransformersRouter):
            routers[prefix] = module
    return _declared_by(Connector, model) | {
        f"{prefix}.{name}": tensor.detach()
        for prefix, router in routers.items()
        for name, tensor in [*router.named_buffers(), *router.named_parameters()]
        if name != "weight"
    }


def _declared_by(kind: type[Connector | Experts], model: nn.Module) -> dict[str, Tensor]:
    return {
        plain_name(f"{prefix}.{name}"): tensor
        for prefix, module in model.named_modules()
        if isinstance(module, kind)
        for name, tensor in module.initial_values().items()
    }


def fill_randomly(shard: Shard, seed: int, std: float) -> None:
    name, shape, start, values = shard
    stop = start + len(values)
    for first in range(start - start % _SEEDED_BLOCK, stop, _SEEDED_BLOCK):
        generator = torch.Generator().manual_seed(derive_seed(seed, name, first))
        noise = torch.randn(min(_SEEDED_BLOCK, math.prod(shape) - first), generator=generator)
        low, high = max(first, start), min(first + len(noise), stop)
        values[low - start : high - start] = noise[low - first : high - first] * std
