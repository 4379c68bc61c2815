"""Measure a run's loss on its validation text, on other text, or on lm-eval's tasks."""

import argparse

import moe_train
from moe_train.cli.settings import add_reading
from moe_train.cli.table import print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or one of its checkpoints")
    parser.add_argument("--data", metavar="FILE", help="a file, folder, glob or hub dataset")
    parser.add_argument("--text-field", metavar="NAME", help="field of --data; default: the run's")
    add_reading(parser)
    parser.add_argument("--budget", metavar="COST", type=float, help="mean path cost per token")
    parser.add_argument(
        "--substitute", action="store_true", help="measure the loss with the routes replaced"
    )
    parser.add_argument(
        "--tasks", metavar="A,B", nargs="+", default=[], help="lm-eval names or task files"
    )
    parser.add_argument("--limit", metavar="N", type=int, help="maximum examples per task")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    metrics = moe_train.evaluate(
        arguments.run,
        arguments.data,
        text_field=arguments.text_field,
        encoding=arguments.encoding,
        decimal=arguments.decimal,
        date_format=arguments.date_format,
        budget=arguments.budget,
        substitute=arguments.substitute,
        tasks=[task for tasks in arguments.tasks for task in tasks.split(",") if task],
        limit=arguments.limit,
    )
    if arguments.json:
        print_json(metrics)
        return
    plain = {name: value for name, value in metrics.items() if not name.startswith("substitute/")}
    print_table([[name, str(round(value, 4))] for name, value in plain.items()])
    if arguments.substitute:
        cases = [name.removesuffix("/rise") for name in metrics if name.endswith("/rise")]
        rows = [
            [
                *case.split("/")[1:],
                f"{metrics[f'{case}/rise']:+.4f}",
                f"{metrics[f'{case}/work']:.2f}x",
            ]
            for case in cases
        ]
        print()
        print_table([["routers", "replaced by", "rise in loss", "work"], *rows])
