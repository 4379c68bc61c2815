"""Write a prediction or an embedding for each sequence of an event table."""

import argparse
from typing import Any

import moe_train
from moe_train.cli.settings import add_reading
from moe_train.tracking.notices import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or one of its checkpoints")
    parser.add_argument(
        "--data",
        metavar="FILE",
        required=True,
        action="append",
        help="a file, folder or glob; may be repeated",
    )
    parser.add_argument("--out", metavar="FILE", required=True, help="a new .csv, .tsv or .parquet")
    parser.add_argument(
        "--embeddings", action="store_true", help="write embeddings instead of predictions"
    )
    add_reading(parser)


def run(**options: Any) -> None:
    print(printable(f"wrote {moe_train.predict(**options)}"))
