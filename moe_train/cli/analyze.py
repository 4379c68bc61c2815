"""Show how a run's weights, gradients, activations and routes changed across its checkpoints."""

import argparse
import math
from typing import Any

import moe_train
from moe_train.cli.table import print_json, print_table

_MATRIX = "effective_rank condition_number gini hoyer frobenius spectral cka pwcca"
_ROUTING = "layer router step saturation churn coactivation similarity specialisation"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, with more detail"
    )


def run(run: str, json: bool) -> None:
    analysis = moe_train.analyze(run)
    if json:
        print_json(analysis._asdict())
        return
    matrices = sorted(analysis.matrices, key=lambda row: (row["kind"], row["name"]))
    _print_section(
        "Matrices. A stack of experts shows their median", matrices, f"kind name step {_MATRIX}"
    )
    routing = sorted(analysis.routing, key=lambda row: (row["layer"], row["router"]))
    _print_section("Routing, on the probe batch", routing, _ROUTING)
    experts = [
        row | {"tokens": "none above chance"} if row["share"] and not row["tokens"] else row
        for row in analysis.experts
    ]
    _print_section(
        "Experts, at the last step", experts, "layer router expert share share_by_source tokens"
    )


def _print_section(title: str, rows: list[dict[str, Any]], columns: str) -> None:
    if rows:
        names = columns.split()
        print(f"{title}:\n")
        print_table([names, *([_cell(row.get(name, math.nan)) for name in names] for row in rows)])
        print()


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return "  ".join(f"{name} {share:.1%}" for name, share in value.items())
    if isinstance(value, list):
        return " ".join(map(repr, value))
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.3g}"
    return str(value)
