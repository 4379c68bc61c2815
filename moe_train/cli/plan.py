"""Show a config's parameters, FLOPs, memory and checkpoint size, without building its model."""

import argparse
import json
from typing import Any

import moe_train
from moe_train.cli.settings import add_settings, split_settings
from moe_train.cli.table import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("--ranks", metavar="N", type=int, help="default: 2")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: this machine's")
    parser.add_argument(
        "--deepspeed", metavar="FILE|NAME", default="zero2", help="config to print; default: zero2"
    )
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")


def run(settings: list[str], as_json: bool, **options: Any) -> None:
    source, overrides = split_settings(settings)
    plan = moe_train.plan(source, *overrides, **options)
    memory = {name: {"total": m.total, **m._asdict()} for name, m in plan.memory.items()}
    if as_json:
        print(json.dumps({**plan._asdict(), "memory": memory}))
        return
    sizes = [
        ["parameters", f"{plan.total_parameters:,} total, {plan.active_parameters:,} active"],
        ["FLOPs per token", f"{plan.flops_per_token:,}, forward and backward"],
        ["checkpoint", f"{plan.checkpoint_bytes / 1e9:,.3f} GB"],
    ]
    print_table(sizes)
    print(f"\nGB per rank, estimated for {plan.ranks} {plan.device} rank(s) in {plan.precision}:\n")
    rows = [[name, *(f"{n / 1e9:.2f}" for n in parts.values())] for name, parts in memory.items()]
    print_table([["layout", *next(iter(memory.values()))], *rows])
    print(f"\nWhat DeepSpeed gets for {plan.deepspeed_layout}:\n")
    print(json.dumps(plan.deepspeed, indent=2))
