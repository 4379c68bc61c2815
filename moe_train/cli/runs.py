"""List runs, with their state, their loss and the settings in which they differ."""

import argparse
import math
from collections import Counter

import moe_train
from moe_train.cli.table import print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", nargs="?", default="runs", help="default: runs")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON list")


def run(folder: str, as_json: bool) -> None:
    from moe_train.analysis.report.comparison import as_text

    found = moe_train.runs(folder)
    if as_json:
        print_json([{**own._asdict(), "dir": str(own.dir)} for own in found])
        return
    texts = [[f"{key}={as_text(value)}" for key, value in own.settings.items()] for own in found]
    counts = Counter(text for own in texts for text in own)
    rows = [["run", "state", "step", "train loss", "val loss", "settings, unless most have them"]]
    for (path, state, step, steps, *losses, _), own in zip(found, texts, strict=True):
        figures = ("" if math.isnan(loss) else f"{loss:.4f}" for loss in losses)
        unusual = " ".join(text for text in own if 2 * counts[text] <= len(found))
        rows.append([str(path), state, f"{step}/{steps or '?'}", *figures, unusual])
    print_table(rows)
