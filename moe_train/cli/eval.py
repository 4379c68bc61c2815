"""Measure a model's loss on text or the accuracy of its answers, or run lm-eval's tasks."""

import argparse
from typing import Any

import moe_train
from moe_train.cli.settings import add_model, add_offload, add_precision, add_reading, add_steering
from moe_train.cli.table import print_json, print_table
from moe_train.config.seams import REWARDS
from moe_train.errors import UserError
from moe_train.startup import importing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="data.KEY=VALUE",
        help="how rows are read for --reward, such as data.rename.problem=prompt",
    )
    add_precision(parser)
    add_offload(parser)
    parser.add_argument(
        "--data",
        metavar="FILE",
        action="append",
        help="a file, folder, glob or hub dataset; may be repeated",
    )
    parser.add_argument(
        "--reward",
        metavar="NAME",
        help="score the model's own answers to the rows, in place of the loss: "
        f"{', '.join(REWARDS.built_in)} or package.module:function",
    )
    parser.add_argument(
        "--max-new-tokens",
        metavar="N",
        type=int,
        help="where an answer is cut off; default: twice the longest in the data, and at least 256",
    )
    parser.add_argument("--system", metavar="TEXT", help="a system prompt for the rows")
    parser.add_argument("--out", metavar="FILE", help="save the answers there, as JSON lines")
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
    parser.add_argument(
        "--limit", metavar="N", type=int, help="maximum examples per task, or rows for --reward"
    )
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="put the tasks through the chat template; default: if the run trained on chats, or a "
        "transformers model has a template. For --reward: take a string for a user's turn",
    )
    parser.add_argument(
        "--fewshot", metavar="N", type=int, help="solved examples per question; default: the task's"
    )
    add_steering(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(
    run: str,
    data: list[str] | None,
    settings: list[str],
    tasks: list[str],
    substitute: bool,
    json: bool,
    **options: Any,
) -> None:
    names = [task for listed in tasks for task in listed.split(",") if task]
    if tasks and not names:
        raise UserError("--tasks names no task")
    if stray := [setting for setting in settings if "=" not in setting]:
        raise UserError(f"unrecognized argument {stray[0]}; give each file its own --data")
    with importing():
        from moe_train.engines.distributed.host import return_large_blocks

    return_large_blocks()
    metrics = moe_train.evaluate(
        run, data, *settings, tasks=names, substitute=substitute, **options
    )
    if json:
        print_json(metrics)
        return
    shown = [name for name in metrics if not name.startswith("substitute/")]
    print_table([[name, str(round(metrics[name], 4))] for name in shown])
    if substitute:
        print()
        _print_substitutions(metrics)


def _print_substitutions(metrics: dict[str, float]) -> None:
    rows = [["routers", "replaced by", "rise in loss", "work"]]
    for name, rise in metrics.items():
        if name.startswith("substitute/") and name.endswith("/rise"):
            _, routers, substitute, _ = name.split("/")
            work = metrics[f"substitute/{routers}/{substitute}/work"]
            rows.append([routers, substitute, f"{rise:+.4f}", f"{work:.2f}x"])
    print_table(rows)
