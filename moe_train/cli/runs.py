"""List runs, with their state, their loss and the settings in which they differ."""

import argparse
import math
from collections import Counter
from itertools import chain

import moe_train
from moe_train.cli.table import print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", nargs="?", default="runs", help="default: runs")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON list")


def run(folder: str, as_json: bool) -> None:
    from moe_train.analysis.report.comparison import as_text

    runs = moe_train.runs(folder)
    if as_json:
        print_json([{**listed._asdict(), "dir": str(listed.dir)} for listed in runs])
        return
    overrides = [
        [f"{key}={as_text(value)}" for key, value in listed.settings.items()] for listed in runs
    ]
    counts = Counter(chain.from_iterable(overrides))
    rows = [["run", "state", "step", "train loss", "val loss", "settings, unless most have them"]]
    for listed, its_overrides in zip(runs, overrides, strict=True):
        progress = f"{listed.step}/{listed.steps or '?'}"
        losses = map(_loss_cell, (listed.train_loss, listed.val_loss))
        unusual = " ".join(text for text in its_overrides if 2 * counts[text] <= len(runs))
        rows.append([str(listed.dir), listed.state, progress, *losses, unusual])
    print_table(rows)


def _loss_cell(loss: float) -> str:
    return "" if math.isnan(loss) else f"{loss:.4f}"
