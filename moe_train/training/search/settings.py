"""Finds the setting that fits, changes the training least, and among those is the fastest."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from moe_train.config.fields import Offload
from moe_train.config.layout import Layout
from moe_train.config.named_layouts import engine_flags, engine_name
from moe_train.config.schema import Config
from moe_train.config.tree import Tree, flatten
from moe_train.config.workload import Workload
from moe_train.errors import UserError
from moe_train.memory.device import SAFE_SHARE, WORKABLE_SHARE, Device, Memory, Verdict
from moe_train.memory.estimate import MemoryModel, Uses
from moe_train.memory.fitting import fitted
from moe_train.memory.sizes import ModelSizes
from moe_train.models.components import dissect
from moe_train.models.finetune.lora_targets import adaptable_weights
from moe_train.training.search.layouts import Choice, assess, on_each_layout, roughly
from moe_train.training.search.traffic import Links
from moe_train.training.search.variants import Measured, Variants, as_text, with_lora

# Rough speeds, which only put the settings in order: FLOPs a second, and bytes a second.
_FLOPS = {"cuda": 2e14, "cpu": 2e11}
_FETCHED = {"cpu": 2e10, "disk": 2e9}

_CHECKPOINTING = "train.activation_checkpointing"
_MICRO_BATCH = "train.micro_batch_size"
_OFFLOAD = "model.offload"
_QUANTIZE = "model.quantize"
_TARGETS = "train.lora.targets"
_DEGREES = "train.expert_parallel", "train.sequence_parallel"
_EFFECTS = {
    "train.lora.rank": "trains LoRA adapters, and no other weights",
    _QUANTIZE: "rounds the frozen matrices, so the run starts a little away from the model",
    _TARGETS: "leaves the experts as they are",
    _CHECKPOINTING: "runs each block forward twice, with the same results",
    _MICRO_BATCH: "accumulates the same batch in smaller parts",
    f"{_OFFLOAD}=none": "keeps the frozen weights on the device",
    f"{_OFFLOAD}=cpu": "keeps the frozen experts in host memory: slower, with the same results",
    f"{_OFFLOAD}=disk": "reads frozen weights from their files: slower, with the same results",
    "train.expert_parallel": "splits each layer's experts over so many ranks",
    "train.sequence_parallel": "splits each sequence over so many ranks",
}
_SIZE_KEYS = (
    "model.hidden_size",
    "model.layers",
    "model.heads",
    "model.head_size",
    "model.mlp_size",
    "model.moe.experts",
    "model.moe.expert_size",
    "model.moe.shared_experts",
    "model.connections.mixer_size",
    "model.connections.predictor_size",
    "model.connections.rank",
    "train.lora.rank",
)


class Change(NamedTuple):
    """One difference from what the user has asked for."""

    arguments: tuple[str, ...]  # an override, or an engine's flag with its value
    effect: str
    replaces: str | None  # what the user has set

    def __str__(self) -> str:
        if not self.arguments:
            return f"no {self.replaces}"
        replaced = f" (in place of {self.replaces})" if self.replaces else ""
        return " ".join(self.arguments) + replaced


class Setting(NamedTuple):
    """A way to run the request, and what that takes."""

    changes: tuple[Change, ...]
    layout: str
    micro_batch_size: int
    offload: Offload  # of the frozen weights
    offloads: bool  # those, or the optimizer
    memory: Memory
    uses: Uses
    verdict: Verdict | None
    advice: str | None = None  # what is left to try, if it does not fit


class _Candidate(NamedTuple):
    method: Tree  # the overrides that change what is trained, or on which weights
    workload: Workload
    sizes: ModelSizes
    choice: Choice


class SettingSearch:
    """Goes through the ways to train from the nearest to the request, and stops at one that fits.

    Within each, it tries all that leaves the results as they are: the parallelism strategy,
    activation checkpointing, the micro-batch and offload.
    """

    def __init__(
        self, variants: Variants, device: Device, links: Links, asked: Config, own: Layout | None
    ) -> None:
        """`asked` is the config as the user gave it, and `own` any engine that the user named."""
        self._variants = variants
        self._device = device
        self._links = links
        self._own = own
        given = flatten(asked.given())
        self._given = {key: value for key, value in given.items() if value != "auto"}
        self._asked = asked
        self._start = variants.measure({})
        self._candidates: dict[str, list[_Candidate]] = {}

    def best(self, most: float = 1) -> Setting:
        """Return the best within that share of the memory, or else the closest, with advice."""
        if found := self._first(WORKABLE_SHARE) or self._first(most):
            return self._described(found)
        tried = (each for method in self._methods() for each in self._candidates_of(method))
        closest = min(tried, key=self._share)
        advice = _advice(closest.workload, closest.choice.memory)
        return self._described(closest)._replace(advice=advice)

    def with_room_to_spare(self) -> Setting | None:
        """Return the best setting that is not tight."""
        found = self._first(SAFE_SHARE)
        return found and self._described(found)

    def without_offload(self) -> Setting | None:
        """Return the best setting that keeps everything on the device."""
        experts = self._start.sizes.experts.total / self._start.workload.layout.ranks
        if experts / 2 > (self._device.memory or 0):  # even in 4 bits, so no model need be built
            return None
        found = self._first(WORKABLE_SHARE, lambda choice: not any(choice.offloading))
        return found and self._described(found)

    def _first(
        self, share: float, accepts: Callable[[Choice], bool] = lambda _: True
    ) -> _Candidate | None:
        for method in self._methods():
            candidates = (each for each in self._candidates_of(method) if accepts(each.choice))
            if fitting := [each for each in candidates if self._share(each) <= share]:
                return min(fitting, key=self._drawbacks)
        return None

    def _share(self, candidate: _Candidate) -> float:
        return self._device.share(candidate.choice.memory)

    def _drawbacks(self, candidate: _Candidate) -> tuple[object, ...]:
        """Return what counts against a candidate, the worst first."""
        choice = candidate.choice
        offloads_optimizer, offload = choice.offloading
        changes = list(self._changes(candidate))
        return (
            offloads_optimizer and candidate.workload.layout != self._own,
            offload,
            sum(change.replaces is not None for change in changes),
            choice.verdict == "tight",
            roughly(choice.traffic.seconds + self._added_seconds(candidate)),
            len(changes),
            choice.memory.total,
        )

    def _added_seconds(self, candidate: _Candidate) -> float:
        """Return the time in a step for recomputation, and for fetching offloaded experts."""
        _, workload, sizes, _ = candidate
        config = workload.config
        moe = config.model.moe
        micro_batches = workload.batching.accumulation
        seconds = 0.0
        if config.train.activation_checkpointing:
            idle = sizes.experts.total * (1 - moe.top_k / moe.experts) if moe.experts else 0
            active = sizes.whole.total - sizes.outside_blocks - idle
            tokens = micro_batches * workload.micro_batch_tokens
            seconds += 2 * active * tokens / _FLOPS[self._device.name]
        if workload.offload != "none":  # in forward, and again in backward
            fetched = 2 * sizes.frozen_experts.nbytes(4) / config.train.expert_parallel
            seconds += micro_batches * fetched / _FETCHED[workload.offload]
        return seconds

    # What is tried.

    def _methods(self) -> list[Tree]:
        """Return the overrides of each way to train, from the nearest to the request.

        Those that undo a choice of the user's come last.
        """
        config = self._start.workload.config
        methods: list[Tree] = [{}]
        if self._variants.may_change_method:
            lora = {} if config.train.lora.rank else with_lora(config.train)
            if lora and config.freezes_stored_weights:  # it may keep its way to train a part
                methods += self._quantizations()
            methods += [lora | smaller for smaller in self._smaller_loras() if lora | smaller]
        if config.model.offload != "auto":
            methods += [method | {_OFFLOAD: "auto"} for method in methods]
        return sorted(methods, key=lambda method: len(method.keys() & self._given.keys()))

    def _quantizations(self) -> list[Tree]:
        """Return the overrides for each format that has fewer bits than the request's."""
        formats = {None: ["int8", "nf4"], "int8": ["nf4"], "nf4": []}
        return [{_QUANTIZE: name} for name in formats[self._asked.model.quantize]]

    def _smaller_loras(self) -> list[Tree]:
        """Return the overrides that make a LoRA run ever smaller, and first of all none."""
        sizes = self._start.sizes
        quantizations = self._quantizations()
        if not sizes.experts.total:
            return [{}, *quantizations]
        components = dissect(self._start.model).components
        adaptable = {components[name] for name in adaptable_weights(self._start.model)}
        dense_only = {_TARGETS: sorted(adaptable - {"experts"})}
        both = [dense_only | quantization for quantization in quantizations[-1:]]
        if self._variants.is_published_quantized:  # a second rounding would lose that model
            return [{}, dense_only, *quantizations, *both]
        return [{}, *quantizations, dense_only, *both]

    def _candidates_of(self, method: Tree) -> list[_Candidate]:
        key = repr(method)
        if key not in self._candidates:
            self._candidates[key] = list(self._try(method))
        return self._candidates[key]

    def _try(self, method: Tree) -> Iterator[_Candidate]:
        try:
            measured = self._variants.measure(method) if method else self._start
        except UserError:  # training would refuse it, as for widths that nf4 cannot take
            return
        if _TARGETS in method and not self._adapts_experts():
            return
        sizes = measured.sizes
        for variant in self._with_same_results(measured):
            for workload in on_each_layout(variant, self._device, self._own):
                workload = fitted(workload, sizes, self._device)
                choice = assess(workload, sizes, self._device, self._links)
                yield _Candidate(method, workload, sizes, choice)

    def _adapts_experts(self) -> bool:
        """Return whether the request's adapters are on the experts, as new ones would be."""
        has_adapters = self._start.workload.config.train.lora.rank
        return not has_adapters or any(any(block.factors) for block in self._start.sizes.blocks)

    def _with_same_results(self, measured: Measured) -> Iterator[Measured]:
        """Yield the variant, and the same with checkpointing or any micro-batch that fits."""
        train = measured.workload.config.train
        checkpointing = dict.fromkeys([train.activation_checkpointing, True])
        micro_batches = dict.fromkeys([train.micro_batch_size, "auto"])
        if (file := self._own and self._own.deepspeed) and file.fixes_micro_batch:
            micro_batches = dict.fromkeys([train.micro_batch_size])
        if self._device.memory is None:  # then nothing speaks for a change
            yield measured
            return
        for is_checkpointed, micro_batch in product(checkpointing, micro_batches):
            workload = measured.workload.copy()
            workload.config.train.activation_checkpointing = is_checkpointed
            workload.config.train.micro_batch_size = micro_batch
            yield measured._replace(workload=workload)

    # How it is told.

    def _described(self, candidate: _Candidate) -> Setting:
        _, workload, sizes, choice = candidate
        return Setting(
            changes=tuple(self._changes(candidate)),
            layout=choice.layout,
            micro_batch_size=choice.micro_batch_size,
            offload=choice.offload,
            offloads=any(choice.offloading),
            memory=choice.memory,
            uses=MemoryModel(workload.largest_stage(), sizes, self._device).uses(),
            verdict=choice.verdict,
        )

    def _changes(self, candidate: _Candidate) -> Iterator[Change]:
        for key, value in self._overrides(candidate).items():
            argument = f"{key}={as_text(value)}"
            effect = _EFFECTS.get(argument) or _EFFECTS.get(key, "makes way for the adapters")
            replaces = f"{key}={as_text(self._given[key])}" if key in self._given else None
            yield Change((argument,), effect, replaces)
        yield from self._engine_changes(candidate.workload)

    def _overrides(self, candidate: _Candidate) -> Tree:
        """Return the keys in which a candidate differs from the request."""
        workload = candidate.workload
        train = workload.config.train
        start = self._start.workload
        overrides = dict(candidate.method)
        if train.activation_checkpointing != start.config.train.activation_checkpointing:
            overrides[_CHECKPOINTING] = True
        micro_batch = workload.batching.micro_batch_size
        if start.config.train.micro_batch_size not in ("auto", micro_batch):
            overrides[_MICRO_BATCH] = micro_batch
        overrides.pop(_OFFLOAD, None)
        if workload.offload != start.offload:
            overrides[_OFFLOAD] = workload.offload
        for key in _DEGREES:
            name = key.removeprefix("train.")
            if getattr(train, name) != getattr(self._asked.train, name):
                overrides[key] = getattr(train, name)
        return overrides

    def _engine_changes(self, workload: Workload) -> Iterator[Change]:
        """Yield the change of engine, with what a DeepSpeed file that it replaces had fixed."""
        layout = workload.layout
        own = self._own
        flags = engine_flags(engine_name(layout))
        if layout == own or not (own or flags):
            return
        replaces = " ".join(engine_flags(engine_name(own))) if own else None
        yield Change(flags, f"runs on {layout.describe_engine()}", replaces)
        if file := own and own.deepspeed:
            fixed = file.fixed_settings(layout.ranks, self._start.workload.batching.parts)
            for key, (value, origin) in fixed.items():
                yield Change((f"{key}={as_text(value)}",), f"is {origin}", None)


def _advice(workload: Workload, memory: Memory) -> str:
    """Return what may help where no setting fits. The search itself changes none of it."""
    config = workload.config
    if 2 * memory.activations > memory.total:
        advice = f"Lower data.seq_len ({config.data.seq_len}), or split sequences over more ranks"
        if config.model.attention == "eager":
            advice += ", or set model.attention=sdpa"
        return advice
    if config.is_fine_tune:
        return "Use more ranks, or a device with more memory"
    return f"Use more ranks, or lower one of {_sizes_that_matter(config)}"


def _sizes_that_matter(config: Config) -> str:
    """Return the width, the depth, the experts' sizes, and any that the user has raised."""
    values = flatten(config.model_dump())
    defaults = flatten(Config().model_dump())
    given = flatten(config.given())
    shown = {"model.hidden_size", "model.layers"}
    if config.model.moe.experts:
        shown |= {"model.moe.experts", "model.moe.expert_size"}
    shown |= {key for key in _SIZE_KEYS if key in given and values[key] > defaults[key]}
    return ", ".join(f"{key} ({values[key]})" for key in _SIZE_KEYS if key in shown)
