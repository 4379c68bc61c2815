"""Decides which frozen weights a model's device does not hold, and provides them to its ops."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Protocol

import torch
from rich import filesize
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.config.fields import Offload
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.mapped_files import MappedFile, check_mapped_files
from moe_train.models.components import all_blocks, dissect
from moe_train.models.finetune.narrow_weights import suppliable
from moe_train.models.held_weights import encodings, supply
from moe_train.models.hooks import notice
from moe_train.models.initial_weights import fill_from, plain_name, rows_at_once
from moe_train.models.moe.experts import is_adapter_tensor
from moe_train.models.readout import body_of
from moe_train.offload.courier import CarriedStack, Courier
from moe_train.offload.host_copies import host_copies
from moe_train.offload.host_weights import Arena, HeldForm, HostWeight, ranges_of
from moe_train.offload.pages import Pages, release_around, start_readers
from moe_train.offload.paging import PagedStack, Pager
from moe_train.offload.write_watch import WriteWatch
from moe_train.records import LazyTensor, Shard
from moe_train_kernels.matrices import Lent, Scattered, Weight

_LENDER = "_lender"  # a model's attribute


class Source(Protocol):
    """A model's weights by their plain names, in the forms in which the model holds them."""

    def mapped(self, name: str) -> Tensor | Scattered | None: ...

    def tensor(self, name: str) -> Tensor | LazyTensor | None: ...


def check_offload(offload: str, device: torch.device) -> None:
    """Refuse a choice that the device has no use for."""
    if offload != "none" and device.type not in ("cpu", "cuda"):
        raise UserError(f"offload needs a CPU or a CUDA device, not {device}; choose `none`")
    if offload == "cpu" and device.type != "cuda":
        raise UserError(
            "offload `cpu` keeps the experts in host memory beside a GPU, but this model runs on "
            "the CPU; choose `disk` or `auto`"
        )


def lender_of(model: nn.Module) -> "Lender | None":
    """Return what provides some of a model's weights, if anything does."""
    return getattr(model, _LENDER, None)


def lent_names(model: nn.Module) -> Collection[str]:
    """Return the names of the parameters that a lender provides, and nothing else may fill.

    One that has been written to is the model's own from then on, so a rollback restores it.
    """
    lender = lender_of(model)
    return lender.forms.keys() - lender.written if lender else ()


class Lender:
    """Provides the frozen weights that are not in the device's own memory.

    On a CPU those are all the matrices, and beside a GPU the stacks of experts. A model is given
    its memory between two steps: `withhold` and then `lend`.

    Attributes:
        forms: of the weights that it provides, by their parameters' names.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        source: Source,
        offload: Offload,
        device: torch.device,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Choose an empty model's weights. An engine may cast all that are numbers to `dtype`."""
        check_offload(offload, device)
        self.offload = offload
        self._model = model
        self._source = source
        self._device = device
        self._anatomy = dissect(model)
        self._suppliable = set(suppliable(model))
        self._whole_forms = self._candidates(dtype)
        self._views = {} if offload == "cpu" else self._find_views()
        self.forms = {
            name: form
            for name, form in self._whole_forms.items()
            if name in self._views
            or (offload != "none" and source.tensor(plain_name(name)) is not None)
        }
        self._copies: dict[str, Tensor] = {}  # of those that have no view
        self._watch: WriteWatch | None = None

    def withhold(self) -> None:
        """Take the rows from its parameters, so that no engine allocates, sends or casts them."""
        for name in self.forms:
            parameter = self._model.get_parameter(name)
            parameter.data = parameter.new_empty(0, *parameter.shape[1:])
        if self.forms:
            setattr(self._model, _LENDER, self)

    def lend(self, ranks: Ranks, beat: Callable[[], None] = lambda: None) -> None:
        """Give the model its weights, once any experts are shared out. Every rank calls it.

        Args:
            beat: called while weights are copied, to tell a watchdog that the run is alive.
        """
        if not self.forms:
            return
        self.forms = {name: self._own_form(name) for name in self.forms}
        if lacking := {name: form for name, form in self.forms.items() if name not in self._views}:
            self._copies = host_copies(
                Arena(lacking),
                read_pieces=lambda name: self._pieces(name, beat),
                ranks=ranks,
                content=tuple(self._own_rows(name).start for name in lacking),
                in_memory=self.offload == "cpu",
            )
        self._attach()

    def watch_writes(self) -> None:
        """Have each forward pass call `check_writes`, since a user's code is to get the model."""
        if self._watch is None:
            self._watch = WriteWatch(self._model, self.forms, drops_pages=self.offload != "none")
            body_of(self._model).register_forward_pre_hook(notice(self.check_writes))

    def check_writes(self) -> None:
        """Refuse to go on if a write to one of the watched weights is lost."""
        if self._watch:
            self._watch.check()

    @property
    def written(self) -> Collection[str]:
        """The names of the weights that a user's code has changed."""
        return self._watch.written if self._watch else ()

    def describe(self) -> str:
        """Return which offload this is, and what it comes to for this model."""
        if not self.forms:
            reason = "" if self.offload == "none" else ", since no weight can leave the device"
            return f"none{reason}"
        size = filesize.decimal(sum(self._whole_forms[name].nbytes for name in self.forms))
        what = "frozen weights" if self._device.type == "cpu" else "frozen experts"
        where = {
            "none": "are mapped from their files",
            "cpu": "stay in host memory",
            "disk": "are read from the disk as they are used",
        }
        return f"{self.offload}: {size} of {what} {where[self.offload]}"

    def _candidates(self, dtype: torch.dtype | None) -> dict[str, HeldForm]:
        """Return the held forms of the whole weights that may leave the device."""
        encoded = encodings(self._model)
        forms = {}
        for name, parameter in self._model.named_parameters():
            if not parameter.requires_grad and self._may_leave(name, parameter):
                held_in = dtype if dtype and parameter.is_floating_point() else parameter.dtype
                forms[name] = HeldForm(tuple(parameter.shape), held_in, encoded.get(name))
        return forms

    def _may_leave(self, name: str, parameter: Tensor) -> bool:
        if self._device.type != "cpu":
            return self.offload != "none" and self._is_stack(name)
        is_small = self._anatomy.components[name] in ("router", "norm") or name.endswith("bias")
        return parameter.ndim > 1 and not (is_small or is_adapter_tensor(name))

    def _is_stack(self, name: str) -> bool:
        """Return whether a weight is a stack of experts that an op can borrow."""
        return name in self._anatomy.stacks and name in self._suppliable

    def _find_views(self) -> dict[str, Tensor | Scattered]:
        """Return the whole weights that the source's files have just as the model holds them."""
        views = {}
        for name, form in self._whole_forms.items():
            view = self._source.mapped(plain_name(name))
            is_usable = isinstance(view, Tensor) or name in self._suppliable
            if view is not None and is_usable and form.is_met_by(view):
                views[name] = view
        return views

    def _own_rows(self, name: str) -> range:
        """Return this rank's experts of a stack, or all the rows of another weight."""
        rows = range(self._whole_forms[name].shape[0])
        layer = self._anatomy.stacks.get(name)
        return rows if layer is None else rows[self._anatomy.layers[layer].stack.held]

    def _own_form(self, name: str) -> HeldForm:
        whole = self._whole_forms[name]
        return whole._replace(shape=(len(self._own_rows(name)), *whole.shape[1:]))

    def _pieces(self, name: str, beat: Callable[[], None]) -> Iterator[Tensor]:
        """Yield this rank's rows of a weight in the held form, a few at a time."""
        form = self._whole_forms[name]
        whole = self._source.tensor(plain_name(name))
        assert whole is not None
        rows = self._own_rows(name)
        width = math.prod(form.shape[1:])
        count = rows_at_once(form.shape)
        for first in rows[::count]:
            piece = torch.empty(min(count, rows.stop - first) * width, dtype=form.dtype)
            fill_from(Shard(name, form.shape, first * width, piece), whole)
            yield piece
            beat()

    def _own_values(self, name: str) -> Tensor | Scattered:
        if name in self._copies:
            return self._copies[name]
        view = self._views[name]
        if name not in self._anatomy.stacks:
            return view
        rows = self._own_rows(name)
        experts = slice(rows.start, rows.stop)
        return view[experts] if isinstance(view, Tensor) else view.of_experts(experts)

    def _attach(self) -> None:
        """Put the weights into the model."""
        model = self._model
        weights = {
            name: HostWeight(form, self._own_values(name)) for name, form in self.forms.items()
        }
        stand_ins: dict[str, Weight] = {
            name: weight.values
            for name, weight in weights.items()
            if isinstance(weight.values, Scattered)
        }
        if self._device.type != "cpu":
            stand_ins |= self._carried(weights)
        elif self.offload == "disk":
            stand_ins |= self._paged(weights)
        supply(model, stand_ins)
        for name, weight in weights.items():
            if isinstance(weight.values, Tensor):  # for the ops on a CPU, and for checkpoints
                model.get_parameter(name).data = weight.values
        mapped = ranges_of(weights[name] for name in self._views)
        _watch_files(model, {pages.file for pages in mapped})

    def _carried(self, weights: Mapping[str, HostWeight]) -> dict[str, Lent]:
        """Return the stacks as a courier brings them to the GPU."""
        by_layer: dict[int, dict[str, HostWeight]] = defaultdict(dict)
        for name, weight in weights.items():
            by_layer[self._anatomy.stacks[name]][name] = weight
        layers = [by_layer[place] for place in sorted(by_layer)]
        courier = Courier(layers, self._device, from_files=self.offload == "disk")
        return {
            name: CarriedStack(courier, number, name, weight.form)
            for number, layer in enumerate(layers)
            for name, weight in layer.items()
        }

    def _paged(self, weights: Mapping[str, HostWeight]) -> dict[str, Lent]:
        """Have a pager follow the blocks, and return the stacks that tell it their busy experts."""
        blocks = all_blocks(self._model)
        block_of = self._anatomy.blocks
        names_by_stage: list[list[str]] = [[] for _ in range(len(blocks) + 1)]
        for name in weights:
            names_by_stage[block_of.get(name, len(blocks))].append(name)
        tables = [name for name in self._tables() if name in weights]
        readers = start_readers()

        def pages_of(names: list[str]) -> Pages:
            stacks = [name for name in names if self._is_stack(name)]
            return Pages(
                readers,
                dense=[weights[name] for name in names if name not in (*stacks, *tables)],
                stacks=[weights[name] for name in stacks],
            )

        stages = [pages_of(names) for names in names_by_stage]
        for name in tables:
            lookup = self._model.get_submodule(name.rpartition(".")[0])
            release_around(lookup, weights[name], outside_blocks=stages[-1])
        pager = Pager(stages)
        pager.follow(blocks)
        return {
            name: PagedStack(pager, block_of.get(name, len(blocks)), weight)
            for name, weight in weights.items()
            if self._is_stack(name)
        }

    def _tables(self) -> list[str]:
        """Return the names of the embeddings that are not also the output matrix."""
        head = getattr(self._model.get_output_embeddings(), "weight", None)
        return [
            name
            for name, parameter in self._model.named_parameters()
            if self._anatomy.components[name] == "embedding" and parameter is not head
        ]


def _watch_files(model: PreTrainedModel, files: set[MappedFile]) -> None:
    """Have each forward pass refuse to begin or to end with a file that has been overwritten."""
    check = notice(lambda: check_mapped_files(files))
    body = body_of(model)
    body.register_forward_pre_hook(check)
    body.register_forward_hook(check)
