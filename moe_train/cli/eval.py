"""Measure a model's loss on its run's validation text or other text, or run lm-eval's tasks."""

import argparse
from typing import Any

import moe_train
from moe_train.cli.settings import add_model, add_reading
from moe_train.cli.table import print_json, print_table
from moe_train.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--data",
        metavar="FILE",
        action="append",
        help="a file, folder, glob or hub dataset; may be repeated",
    )
    parser.add_argument("--text-field", metavar="NAME", help="field of --data; default: the run's")
    add_reading(parser)
    parser.add_argument(
        "--seq-len", metavar="N", type=int, help="sequence length; default: the run's, or else 256"
    )
    parser.add_argument("--budget", metavar="COST", type=float, help="mean path cost per token")
    parser.add_argument(
        "--substitute", action="store_true", help="measure the loss with the routes replaced"
    )
    parser.add_argument(
        "--tasks",
        metavar="A,B",
        nargs="+",
        action="extend",
        default=[],
        help="lm-eval names or task files",
    )
    parser.add_argument("--limit", metavar="N", type=int, help="maximum examples per task")
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="put the tasks through the chat template; default: if the run trained on chats, or a "
        "transformers model has a template",
    )
    parser.add_argument(
        "--fewshot", metavar="N", type=int, help="solved examples per question; default: the task's"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(tasks: list[str], substitute: bool, json: bool, **options: Any) -> None:
    names = [task for listed in tasks for task in listed.split(",") if task]
    if tasks and not names:
        raise UserError("--tasks names no task")
    metrics = moe_train.evaluate(tasks=names, substitute=substitute, **options)
    if json:
        print_json(metrics)
        return
    plain = {name: value for name, value in metrics.items() if not name.startswith("substitute/")}
    print_table([[name, str(round(value, 4))] for name, value in plain.items()])
    if substitute:
        rows = [["routers", "replaced by", "rise in loss", "work"]]
        for case in [name.removesuffix("/rise") for name in metrics if name.endswith("/rise")]:
            rise, work = metrics[f"{case}/rise"], metrics[f"{case}/work"]
            rows.append([*case.split("/")[1:], f"{rise:+.4f}", f"{work:.2f}x"])
        print()
        print_table(rows)
