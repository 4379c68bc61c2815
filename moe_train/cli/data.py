"""Show a config's data statistics, and a step's sequences with their trained tokens marked."""

import argparse

import moe_train
from moe_train.cli.settings import add_settings, split_settings
from moe_train.cli.table import print_table
from moe_train.errors import UserError
from moe_train.tracking.notices import printable

_HEADER = "source documents tokens median longest rows padding trained truncated left_out"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("--step", metavar="N", type=int, default=1, help="default: 1")
    parser.add_argument("--rows", metavar="N", type=int, help="sequences to show; default: all")


def run(settings: list[str], step: int, rows: int | None) -> None:
    if rows is not None and rows < 0:
        raise UserError(f"--rows must be 0 or more, not {rows}")
    config, overrides = split_settings(settings)
    report = moe_train.describe_data(config, *overrides, step=step)
    table = [[name.replace("_", " ") for name in _HEADER.split()]]
    for part, name, *statistics in report.sources:
        cells = (f"{n:.1%}" if isinstance(n, float) else f"{n:,}" for n in statistics)
        table.append([f"{part} {name}", *cells])
    print_table(table)
    for source, forms in report.forms.items():
        print(printable(f"{source} was read as: {forms}"))
    print(f"\nThe run's {report.steps:,} steps are {report.epochs:.2f} epochs.")
    learnt = "from its own completions of them" if report.are_prompts else "[[marked]] text"
    print(f"Step {report.step} has {len(report.rows)} rows. The model learns {learnt}.")
    for number, row in enumerate(report.rows[:rows], 1):
        heading = f"\nRow {number}, from {row.source}, with {row.padding} token(s) of padding:"
        print(printable(heading))
        for spans in row.documents:
            text = "".join(f"[[{span.text}]]" if span.trained else span.text for span in spans)
            print(printable("  - " + text.replace("\n", "\\n")))
