"""A config together with its layout, checked before anything slow is imported."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from moe_train.config.batching import Batching, plan_batching
from moe_train.config.layout import Layout, launched_precision
from moe_train.config.loader import ConfigSource, load_with_fixed, source_name
from moe_train.config.schema import Config
from moe_train.config.tree import Tree
from moe_train.errors import UserError

Inherited = Mapping[str, tuple[Any, str]]  # a dotted key's value, and where that came from


class Job(NamedTuple):
    name: str  # of the preset or file
    config: Config
    layout: Layout
    batching: Batching

    def deepspeed_settings(self, on_gpu: bool) -> Tree | None:
        """The JSON that DeepSpeed gets, once `train.precision` is no longer `auto`."""
        file = self.layout.deepspeed
        return file and file.resolve(self.config, self.batching, on_gpu)


def plan_job(
    source: ConfigSource,
    overrides: tuple[str, ...],
    layout: Layout,
    inherited: Inherited | None = None,
) -> Job:
    config = config_for(source, overrides, layout, inherited)
    if layout.deepspeed:
        layout.deepspeed.settle_accumulation(config, layout.ranks)
    return Job(source_name(source, config), config, layout, plan_batching(config, layout.ranks))


def config_for(
    source: ConfigSource, overrides: tuple[str, ...], layout: Layout, inherited: Inherited | None
) -> Config:
    """With the settings that the layout fixes, and those of a model that the run starts from."""
    fixed = layout.deepspeed.fixed_settings(layout.ranks) if layout.deepspeed else {}
    if precision := launched_precision():
        in_file, origin = fixed.get("train.precision", (precision, ""))
        if in_file != precision:
            raise UserError(f"accelerate asks for {precision}, but {origin} says {in_file}")
        fixed["train.precision"] = precision, "accelerate's --mixed_precision"
    config = load_with_fixed(source, overrides, {**fixed, **(inherited or {})})
    layout.check(config)
    return config
