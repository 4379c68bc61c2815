"""Check this machine's packages, devices, kernels, network and MLflow, and say what to fix."""

import argparse
import os

import moe_train
from moe_train.errors import TrainingError
from moe_train.tracking.notices import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks", metavar="N", type=int, help="default: one on each GPU, or 2 on a CPU"
    )
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # from launchers


def run(ranks: int | None, local_rank: str | None) -> None:
    prints_all = os.environ.get("LOCAL_RANK", "0") == "0"  # a node's other ranks print problems
    problems = 0
    last_topic = ""
    for topic, subject, detail, fix in moe_train.doctor(ranks):
        heading = topic if topic != last_topic else ""
        last_topic = topic
        if prints_all or fix:
            print(printable(f"{heading:<10}{subject:<31} {detail}"), flush=True)
        if fix:
            print(f"{'':<10}PROBLEM. Fix: {fix}", flush=True)
            problems += 1
    if problems:
        raise TrainingError(f"found {problems} problem(s)")
    if prints_all:
        print("\nNo problem found.")
