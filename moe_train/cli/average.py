"""Write a checkpoint whose weights are the mean of others'."""

import argparse

import moe_train
from moe_train.tracking.notices import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoints", metavar="CHECKPOINT", nargs="+", help="or a run folder, for its newest"
    )
    parser.add_argument("--out", metavar="OUT", required=True, help="a new or empty folder")


def run(checkpoints: list[str], out: str) -> None:
    print(printable(str(moe_train.average(*checkpoints, out=out))))
