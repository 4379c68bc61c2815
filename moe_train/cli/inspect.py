"""Show how any MoE routes some text, and write a report."""

import argparse
import math
from typing import TYPE_CHECKING, Any

import moe_train
from moe_train.cli.settings import add_offload, add_precision, add_sample
from moe_train.cli.table import print_json, print_table
from moe_train.tracking.notices import printable

if TYPE_CHECKING:
    from moe_train.analysis.inspection import TableRow

# By metric: its heading and its format.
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
    add_precision(parser)
    add_offload(parser)
    parser.add_argument("--against", metavar="MODEL", help="another model to compare it with")
    parser.add_argument(
        "--out", metavar="FILE.html", default="inspection.html", help="default: inspection.html"
    )


def run(json: bool, **options: Any) -> None:
    inspection = moe_train.inspect(**options)
    if json:
        print_json({**inspection._asdict(), "report": str(inspection.report)})
        return
    _print_layers(inspection.layers)
    if len(inspection.tokens) > 1:
        print()
        _print_specialists(inspection.experts, list(inspection.tokens))
    print(printable(f"\n{inspection.report}"))


def _print_layers(layers: "list[TableRow]") -> None:
    columns = []
    for metric, (heading, spec) in _COLUMNS.items():
        if not math.isnan(layers[0].get(metric, math.nan)):
            columns.append([heading, *(format(layer[metric], spec) for layer in layers)])
    print_table([list(row) for row in zip(*columns, strict=True)])


def _print_specialists(experts: "list[TableRow]", data_sets: list[str]) -> None:
    from moe_train.analysis.inspection import specialists

    rows = [["specialist", *(f"of {name}" for name in data_sets), "typical tokens"]]
    for expert in specialists(experts, 3):
        shares = (f"{share:.0%}" for share in expert["tokens_taken"].values())
        tokens = " ".join(map(repr, expert["tokens"][:5]))
        rows.append([f"L{expert['layer']}.E{expert['expert']}", *shares, tokens])
    print_table(rows)
