"""What an extension adds to the report of one of its runs."""

from collections.abc import Iterable
from typing import NamedTuple

from moe_train.analysis.report.charts import Chart
from moe_train.analysis.report.history import History
from moe_train.checkpoint.dynamics import Dynamics
from moe_train.config.model import ModelConfig
from moe_train.config.schema import Config


class Headline(NamedTuple):
    """A metric whose last value stands at the top of the page."""

    metric: str
    label: str
    format: str = "{:.3f}"


class Additions:
    """Nothing, as for a model of text. `marks` are the steps at which alarms began."""

    loss_note = "In nats per token."
    headlines: tuple[Headline, ...] = ()

    def training_charts(self, run: History, marks: list[int]) -> Iterable[Chart]:
        return ()

    def routing_charts(self, run: History, marks: list[int]) -> Iterable[Chart]:
        return ()

    def connection_charts(self, dynamics: Dynamics, model: ModelConfig) -> Iterable[Chart]:
        return ()


def additions_for(config: Config) -> Additions:
    extension = config.extension
    if extension is None or extension.report is None:
        return Additions()
    additions: Additions = extension.load("report")()
    return additions
