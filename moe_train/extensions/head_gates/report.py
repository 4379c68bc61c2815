"""What the report of a run with gated heads shows beside the usual."""

from collections.abc import Iterator

import numpy as np

from moe_train.analysis.report.additions import Additions, Headline
from moe_train.analysis.report.charts import Chart, chart, color, grid_chart, thinned
from moe_train.analysis.report.history import History
from moe_train.checkpoint.dynamics import Dynamics
from moe_train.config.model import ModelConfig
from moe_train.diagnostics.probes import CONNECTIONS
from moe_train.extensions.head_gates.graph import HeadGraph

_SHARES = ("mean_gate", "open_adjacent", "open_skip")


class GateAdditions(Additions):
    headlines = (
        Headline("val/nll_hard", "with hard gates"),
        Headline("val/nll_baseline", "without gates"),
    )

    def routing_charts(self, run: History, marks: list[int]) -> Iterator[Chart]:
        lines = [
            thinned(name, color(number), *run.series[f"topology/{name}"])
            for number, name in enumerate(_SHARES)
            if f"topology/{name}" in run.series
        ]
        if lines:
            note = "In training, with noise. The open ones are shares of the edges of their kind."
            yield chart("Gates", note, lines, marks=marks, limits=(0, 1.02))

    def connection_charts(self, dynamics: Dynamics, model: ModelConfig) -> Iterator[Chart]:
        gates = dynamics[f"probe/{CONNECTIONS}{HeadGraph.label}"].numpy()
        layers = np.arange(len(gates)) // model.heads
        yield grid_chart(
            "Gates between heads",
            "A row for each head, and in it the earlier heads that it reads. 1 is open.",
            np.where(layers[:, None] > layers, gates.T, np.nan),
            ("layer of the sending head", "layer of the reading head"),
            model.layers,
            (0, 1),
        )
