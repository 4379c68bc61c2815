"""Train a grid of configs with seeds, or search with Optuna, and rank the results."""

import argparse
import math
from typing import Any

import moe_train
from moe_train.cli.settings import add_settings, split_settings
from moe_train.cli.table import print_table
from moe_train.errors import UserError
from moe_train.tracking.notices import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument(
        "--vary",
        metavar="KEY=A,B",
        action="append",
        default=[],
        help="a key's values; with --trials also KEY=LOW..HIGH[:log]. Repeat it for a grid",
    )
    parser.add_argument(
        "--case",
        metavar="NAME='key=value ...'",
        action="append",
        default=[],
        help="a named set of overrides. The cases form one more axis",
    )
    parser.add_argument("--seeds", metavar="N", type=int, default=1, help="default: 1")
    parser.add_argument("--trials", metavar="N", type=int, help="search with Optuna, with pruning")
    parser.add_argument(
        "--dense-baseline", action="store_true", help="add a dense model of equal active FLOPs"
    )
    parser.add_argument(
        "--metric",
        metavar="val/NAME[:max]",
        help="what to rank by; default: the validation loss, or a metric that compares better",
    )
    parser.add_argument(
        "--predict",
        metavar="FLOPS",
        type=float,
        help="in a sweep over size, the budget to predict; default: five times the largest",
    )
    parser.add_argument("--deepspeed", metavar="FILE|NAME", help="a DeepSpeed config, as for train")
    parser.add_argument(
        "--ranks", metavar="N", type=int, default=1, help="ranks for each trial; default: 1"
    )


def run(settings: list[str], vary: list[str], case: list[str], **options: Any) -> None:
    config, overrides = split_settings(settings)
    axes = _by_name("--vary", vary)
    cases = _by_name("--case", case)
    sweep = moe_train.sweep(config, *overrides, vary=axes, cases=cases, **options)
    metric = sweep.metric or "val/loss"
    rows = [["rank", "config", metric, "spread", "busiest", "tok/s", "runs", "health"]]
    for rank, entry in enumerate(sweep.ranking, 1):
        results = (
            (entry.score, ".4f"),
            (entry.spread, ".4f"),
            (entry.max_load, ".2f"),
            (entry.tokens_per_sec, ",.0f"),
        )
        cells = ["-" if math.isnan(value) else format(value, spec) for value, spec in results]
        place = str(rank) if entry.complete and sweep.metric else "-"
        health = entry.health + ("" if entry.complete else ", cut short")
        rows.append([place, entry.label, *cells, str(len(entry.runs)), health])
    print_table(rows)
    if sweep.metric is None:
        from moe_train.analysis.report.comparison import NOT_RANKED

        print(f"{NOT_RANKED} Give them one data.val, or name a metric with --metric.")
    if forecast := sweep.forecast:
        print(f"\n{forecast.headline}", *forecast.caveats, sep="\n")
        print(printable(f"  {forecast.command}"))
    for name, reason in sweep.failures.items():
        print(printable(f"{name} failed: {reason}"))
    print(printable(f"\nThe comparison: {sweep.report}"))


def _by_name(flag: str, items: list[str]) -> dict[str, str]:
    parts = (item.partition("=") for item in items)
    named = {name: rest for name, equals, rest in parts if name and equals}
    if len(named) < len(items):
        raise UserError(f"each {flag} must be NAME=..., with a name of its own")
    return named
