"""What a user has asked to train, and on which ranks. It is checked before torch is imported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from moe_train.config.accelerate_options import (
    accelerate_notes,
    accelerate_settings,
    adopt_accelerate_precision,
)
from moe_train.config.effects import refuse_ineffective
from moe_train.config.imposed import NOTHING_IMPOSED, FixedSettings, Imposed
from moe_train.config.layout import Layout
from moe_train.config.loader import ConfigSource, Layers, read_layers
from moe_train.config.named_layouts import named_layout
from moe_train.config.schema import Config
from moe_train.config.start import Start
from moe_train.config.workload import Workload
from moe_train.data.given_rows import with_stored_rows
from moe_train.errors import UserError

_ONE_PROCESS = Layout(ranks=1)


@dataclass(frozen=True)
class Request:
    layers: Layers
    layout: Layout
    allows_idle_keys: bool = False  # a sweep's trial may have keys that only other trials use

    @property
    def start(self) -> Start:
        return self.layers.start

    @cached_property
    def draft(self) -> Workload:
        """The workload as far as it is known without opening the model and the data."""
        return self.workload()

    def with_overrides(self, *overrides: str) -> "Request":
        return replace(self, layers=self.layers.with_overrides(*overrides))

    def on_layout(self, name: str, ranks: int) -> "Request":
        """Return the same request on a parallelism strategy such as `ddp` or `zero3+ep2`."""
        layout, degrees = named_layout(name, ranks)
        return replace(self.with_overrides(degrees), layout=layout)

    def workload(self, from_model: Imposed = NOTHING_IMPOSED) -> Workload:
        """Return a new workload, with the settings that the starting model decides."""
        config = self.config(from_model)
        if self.layout.deepspeed:
            readers = self.layout.ranks // config.train.sequence_parallel
            self.layout.deepspeed.settle_accumulation(config, readers)
        workload = Workload.of(config, self.layout)
        workload.stages()  # which refuses a stage whose batch does not divide
        return workload

    def config(self, from_model: Imposed = NOTHING_IMPOSED) -> Config:
        """Return a new config that suits the layout, although its batch may not divide over it."""
        fixed = {**self._fixed_by_launch(from_model), **from_model.fixed}
        config = self.layers.config(Imposed(fixed, from_model.defaults))
        adopt_accelerate_precision(config)
        self.layout.check(config)
        return config

    def check_effects(self, config: Config) -> None:
        """Refuse any of the user's keys that the config which they led to would not use."""
        if not self.allows_idle_keys:
            refuse_ineffective(self.layers.choices(config))

    def check_trainable(self) -> None:
        """Refuse whatever can be known to be wrong without the model and the data."""
        self.check_effects(self.draft.config)
        self.draft.config.data.require_training_data()

    def notes(self) -> list[str]:
        """Say what the run does not follow of the DeepSpeed file and of Accelerate's options."""
        file = self.layout.deepspeed
        return [*(file.notes() if file else []), *accelerate_notes(self.draft.config)]

    def _fixed_by_launch(self, from_model: Imposed) -> FixedSettings:
        """Return the settings that the DeepSpeed file and Accelerate's options decide."""
        fixed = {}
        if file := self.layout.deepspeed:
            parts = 1
            if file.fixes_both_factors:  # its batch size then counts each part of a sequence
                parts = self.layers.config(from_model).train.sequence_parallel
            fixed = file.fixed_settings(self.layout.ranks, parts)
        for key, (value, option) in accelerate_settings().items():
            in_file, origin = fixed.get(key, (value, ""))
            if in_file != value:
                raise UserError(f"accelerate asks for {value}, but {origin} says {in_file}")
            fixed[key] = value, option
        return fixed


def read_request(
    source: ConfigSource, overrides: Sequence[str] = (), layout: Layout = _ONE_PROCESS
) -> Request:
    """Read the arguments of a command that takes a config. Rows in a mapping become a file."""
    if isinstance(source, Mapping):
        source = with_stored_rows(source)
    return Request(read_layers(source, overrides), layout)
