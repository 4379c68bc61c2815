"""Show how any MoE routes some text, and write a report."""

import argparse
import math
from typing import Any

import moe_train
from moe_train.cli.settings import add_sample
from moe_train.cli.table import print_json, print_table
from moe_train.tracking.notices import printable

_COLUMNS = {
    "layer": ("layer", "d"),
    "max_load": ("busiest", ".1f"),
    "idle": ("idle", "d"),
    "entropy": ("entropy", ".2f"),
    "explained_by_id": ("by token id", ".0%"),
    "specialisation": ("specialisation", ".1%"),
    "same_choices": ("same choices", ".1%"),
    "agreement": ("agreement", ".1%"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sample(parser, tokens="taken of each data set; default: 8192")
    parser.add_argument("--against", metavar="MODEL", help="another model to compare it with")
    parser.add_argument(
        "--out", metavar="FILE.html", default="inspection.html", help="default: inspection.html"
    )


def run(json: bool, **options: Any) -> None:
    found = moe_train.inspect(**options)
    if json:
        print_json({**found._asdict(), "report": str(found.report)})
        return
    from moe_train.analysis.inspection import specialists

    shown = [key for key in _COLUMNS if not math.isnan(found.layers[0].get(key, math.nan))]
    rows = [[format(row[key], _COLUMNS[key][1]) for key in shown] for row in found.layers]
    print_table([[_COLUMNS[key][0] for key in shown], *rows])
    if len(found.tokens) > 1:
        rows = [
            [
                f"L{row['layer']}.E{row['expert']}",
                *(f"{share:.0%}" for share in row["tokens_taken"].values()),
                " ".join(map(repr, row["tokens"][:5])),
            ]
            for row in specialists(found.experts, 3)
        ]
        print()
        print_table(
            [["specialist", *(f"of {name}" for name in found.tokens), "typical tokens"], *rows]
        )
    print(printable(f"\n{found.report}"))
