"""Write one HTML file that shows a run, or compares several."""

import argparse

import moe_train
from moe_train.tracking.notices import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="a run folder: finished, running or killed"
    )
    parser.add_argument(
        "--out", metavar="FILE", help="default: RUN/report.html, or comparison.html for several"
    )
    parser.add_argument(
        "--with-text",
        action="store_true",
        help="keep validation text and error messages in a file outside the run's folder",
    )


def run(runs: list[str], out: str | None, with_text: bool) -> None:
    print(printable(str(moe_train.report(*runs, out=out, with_text=with_text))))
