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
    problems, last_topic = 0, ""
    reports = os.environ.get("LOCAL_RANK", "0") == "0"  # for its node
    for topic, subject, detail, fix in moe_train.doctor(ranks):
        line = f"{topic if topic != last_topic else '':<10}{subject:<31} {detail}"
        if reports or fix:
            print(printable(line), flush=True)
        if fix:
            print(f"{'':<10}PROBLEM. Fix: {fix}", flush=True)
        problems, last_topic = problems + bool(fix), topic
    if problems:
        raise TrainingError(f"found {problems} problem(s)")
    if reports:
        print("\nNo problem found.")
