"""The charts of a run that learns from its own samples."""

from collections.abc import Iterator

from moe_train.analysis.report.charts import Chart, chart, color, thinned
from moe_train.analysis.report.history import History

_OWN_REWARD = "rl/reward/"
# By title: the note, and each line's label and metric.
_CHARTS = {
    "Completion length": ("In tokens.", {"": "rl/length"}),
    "Entropy of the samples": (
        "In nats per token. Near 0, the model has stopped trying other answers.",
        {"": "rl/entropy"},
    ),
    "What teaches nothing": (
        "As shares of the prompts, of the tokens and of the completions.",
        {"no signal": "rl/no_signal", "ratio clipped": "rl/clipped", "cut off": "rl/cut_off"},
    ),
    "Mismatch with the sampler": (
        "The KL divergence per token, and the share of routing decisions that differ.",
        {"KL": "rl/mismatch_kl", "routes": "rl/route_mismatch"},
    ),
    "KL from the starting model": ("In nats per token.", {"": "rl/kl"}),
}


def sampled_reward_chart(run: History, marks: list[int]) -> Chart:
    lines = [thinned("samples", color(0), *run.series["train/reward"])]
    if "val/reward" in run.series:
        lines.append(thinned("validation", color(1), *run.series["val/reward"], dots=True))
    parts = (name for name in run.series if name.startswith(_OWN_REWARD))
    for number, name in enumerate(parts, 2):
        lines.append(thinned(name.removeprefix(_OWN_REWARD), color(number), *run.series[name]))
    note = "The mean over each step's samples, and over greedy answers to validation prompts."
    return chart("Reward", note, lines, marks=marks)


def sample_charts(run: History, marks: list[int]) -> Iterator[Chart]:
    for title, (note, metrics) in _CHARTS.items():
        lines = [
            thinned(label, color(number), *run.series[name])
            for number, (label, name) in enumerate(metrics.items())
            if name in run.series
        ]
        if lines:
            yield chart(title, note, lines, marks=marks, limits=(0, None))
