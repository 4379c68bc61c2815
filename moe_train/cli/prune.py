"""Write a smaller model, without the experts that matter least to some text."""

import argparse
from typing import Any

import moe_train
from moe_train.cli.export import add_dtype, change_rows
from moe_train.cli.settings import add_sample
from moe_train.cli.table import print_json, print_table
from moe_train.tracking.notices import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sample(parser, tokens="to rank the experts on; default: 16384")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "--keep", metavar="SHARE", type=float, default=0.75, help="of the experts; default: 0.75"
    )
    methods = ["total", "reap", "frequency", "random"]
    parser.add_argument("--method", choices=methods, default="total", help="default: total")
    parser.add_argument("--seed", metavar="N", type=int, help="for --method random; default: 0")
    add_dtype(parser, may_quantize=True)


def run(json: bool, **options: Any) -> None:
    pruned = moe_train.prune(**options)
    if json:
        print_json({**pruned._asdict(), "dir": str(pruned.dir)})
        return
    count = len(next(iter(pruned.kept.values())))
    print(printable(f"{pruned.dir} has {count} of {pruned.experts} experts in each MoE layer\n"))
    rows = [["held-out loss", "before", "after", "change"]]
    for name, before in pruned.loss_before.items():
        after = pruned.loss_after[name]
        rows.append([name, f"{before:.4f}", f"{after:.4f}", f"{after - before:+.4f}"])
    print_table(rows)
    if rounding_rows := change_rows(pruned.change_kept, pruned.widened):
        print()
        print_table(rounding_rows)
