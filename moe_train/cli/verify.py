"""Check that a training step under each parallelism strategy matches a single process's."""

import argparse
from typing import Any

import moe_train
from moe_train.cli.settings import add_settings, split_settings
from moe_train.cli.table import print_table
from moe_train.errors import TrainingError
from moe_train.tools.verify.report import StepDifference


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument(
        "--layouts",
        metavar="A,B",
        action="extend",
        type=lambda text: [name.strip() for name in text.split(",")],
        help="parallelism strategies: ddp, fsdp, zero0, zero1, zero2, zero2_offload, zero3, "
        "zero3_offload or DeepSpeed JSON files, each with an optional +epN for expert parallelism "
        "and +spN for sequence parallelism; or all. Default: ddp, fsdp, and zero2 and zero3 with "
        "and without expert parallelism",
    )
    parser.add_argument("--ranks", metavar="N", type=int, help="default: 2")
    parser.add_argument("--steps", metavar="N", type=int, default=3, help="default: 3")


def run(settings: list[str], **options: Any) -> None:
    config, overrides = split_settings(settings)
    verification = moe_train.verify(config, *overrides, **options)
    if verification.changes:
        print(f"For the trial: {', '.join(verification.changes)}.\n")
    print(f"Relative differences between {verification.ranks} rank(s) and one process:\n")
    first = next(iter(verification.layouts.values()))[0]
    rows = [["layout", "step", "loss", *first.gradients, "update", "result"]]
    for name, steps in verification.layouts.items():
        for step in steps:
            differences = step.loss, *step.gradients.values(), step.update
            cells = (f"{difference:.0e}" for difference in differences)
            rows.append([name, str(step.step), *cells, _result(step)])
    print_table(rows)
    if not verification.passed:
        failed = ", ".join(verification.failed)
        raise TrainingError(f"these layouts do not match one process: {failed}")
    print("\nEvery layout takes the step of one process.")


def _result(step: StepDifference) -> str:
    verdict = f"MISMATCH in {', '.join(step.mismatches)}" if step.mismatches else "ok"
    if not step.flipped:
        return verdict
    kind = "route(s) changed" if "routing" in step.mismatches else "near-tie(s) in routing flipped"
    return f"{verdict}; {step.flipped} {kind}, by a score of up to {step.widest_gap:.0e}"
