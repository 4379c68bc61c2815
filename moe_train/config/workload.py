"""A config together with its layout, checked before anything slow is imported."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from moe_train.config.accelerate_options import (
    accelerate_notes,
    accelerate_settings,
    adopt_accelerate_precision,
)
from moe_train.config.batching import Batching, plan_batching
from moe_train.config.layout import Layout
from moe_train.config.loader import ConfigSource, load_with_fixed, source_name
from moe_train.config.schema import Config
from moe_train.config.tree import Tree
from moe_train.errors import UserError

Inherited = Mapping[str, tuple[Any, str]]  # a dotted key's value, and where that came from


class Workload(NamedTuple):
    name: str  # of the preset or file
    config: Config
    layout: Layout
    batching: Batching

    def deepspeed_settings(self, on_gpu: bool) -> Tree | None:
        """The JSON that DeepSpeed gets, once `train.precision` is no longer `auto`."""
        file = self.layout.deepspeed
        return file and file.resolve(self.config, self.batching, on_gpu)

    def holds_16_bits(self, on_gpu: bool) -> bool:
        """Whether DeepSpeed keeps the weights so, beside fp32 copies in its optimizer."""
        settings = self.deepspeed_settings(on_gpu)
        return bool(settings and (settings["bf16"]["enabled"] or settings["fp16"]["enabled"]))

    def gathers_16_bits(self, on_gpu: bool) -> bool:
        """Whether FSDP2 casts its fp32 shards as it gathers them."""
        is_narrow = self.config.train.precision != "fp32"
        return self.layout.fsdp and on_gpu and is_narrow and not self.config.train.fp32_warmup_steps

    @property
    def micro_batch_tokens(self) -> int:
        """On one rank."""
        return self.batching.micro_batch_size * self.config.data.seq_len // self.batching.parts

    def at(self, step: int) -> "Workload":
        """Without stages. No micro-batch has more tokens than `batching` gives one."""
        if (config := self.config.at(step)) is self.config:
            return self
        micro = config.train.micro_batch_size
        tokens = self.micro_batch_tokens
        config.train.micro_batch_size = "auto"
        try:
            batching = plan_batching(config, self.layout.ranks, tokens)
        except UserError as error:
            raise UserError(f"in the stage at step {step}, {error}") from error
        config.train.micro_batch_size = micro
        return self._replace(config=config, batching=batching)

    def stages(self) -> dict[int, "Workload"]:
        """By their first steps."""
        return {step: self.at(step) for step in self.config.first_steps}

    def largest_stage(self) -> "Workload":
        """The one that needs the most memory."""

        def size(workload: Workload) -> tuple[int, int]:
            return workload.micro_batch_tokens, workload.config.data.seq_len

        return max(self.stages().values(), key=size)

    def notes(self) -> list[str]:
        """What the run does not follow of the DeepSpeed file and of Accelerate's options."""
        file = self.layout.deepspeed
        return [*(file.notes() if file else []), *accelerate_notes(self.config)]


def plan_workload(
    source: ConfigSource,
    overrides: tuple[str, ...],
    layout: Layout,
    inherited: Inherited | None = None,
) -> Workload:
    config = config_for(source, overrides, layout, inherited)
    if layout.deepspeed:
        layout.deepspeed.settle_accumulation(config, layout.ranks // config.train.sequence_parallel)
    workload = Workload(
        source_name(source, config), config, layout, plan_batching(config, layout.ranks)
    )
    workload.stages()  # for their errors
    return workload


def config_for(
    source: ConfigSource, overrides: tuple[str, ...], layout: Layout, inherited: Inherited | None
) -> Config:
    """With the settings that the layout fixes, and those of a model that the run starts from."""
    file, parts = layout.deepspeed, 1
    if file and file.fixes_both_factors:
        parts = load_with_fixed(source, overrides, inherited or {}).train.sequence_parallel
    fixed = file.fixed_settings(layout.ranks, parts) if file else {}
    for key, (value, option) in accelerate_settings().items():
        in_file, origin = fixed.get(key, (value, ""))
        if in_file != value:
            raise UserError(f"accelerate asks for {value}, but {origin} says {in_file}")
        fixed[key] = value, option
    config = load_with_fixed(source, overrides, {**fixed, **(inherited or {})})
    adopt_accelerate_precision(config)
    layout.check(config)
    return config
