"""What the report of a run on events shows beside the usual."""

from collections.abc import Iterator

from moe_train.analysis.report.additions import Additions, Headline
from moe_train.analysis.report.charts import Chart, chart, color, thinned
from moe_train.analysis.report.history import History


class EventAdditions(Additions):
    loss_note = "Summed over the targets."
    headlines = (Headline("val/baseline_loss", "of the baselines"),)

    def training_charts(self, run: History, marks: list[int]) -> Iterator[Chart]:
        for column in run.config.data.events.targets:
            metrics = {"model": f"val/loss_{column}", "baseline": f"val/baseline_loss_{column}"}
            lines = [
                thinned(label, color(number), *run.series[metric], dots=True)
                for number, (label, metric) in enumerate(metrics.items())
                if metric in run.series
            ]
            if lines:
                yield chart(f"Loss on {column}", "In validation.", lines, marks=marks)
