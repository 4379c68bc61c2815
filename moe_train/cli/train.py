"""Train a model."""

import argparse
import os

import moe_train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="[PRESET|FILE.yaml] key=value",
        help="a preset (tiny, the default, small, base or large) or a config file, "
        "then overrides such as optim.lr=1e-3",
    )
    parser.add_argument(
        "--deepspeed",
        metavar="FILE|NAME",
        help="a DeepSpeed JSON file, or zero1, zero2, zero2_offload, zero3 or zero3_offload",
    )
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # from launchers


def run(arguments: argparse.Namespace) -> None:
    source, overrides = split_settings(arguments.settings)
    moe_train.train(source, *overrides, deepspeed=arguments.deepspeed)


def split_settings(settings: list[str]) -> tuple[str | None, list[str]]:
    if settings and ("=" not in settings[0] or os.path.isfile(settings[0])):  # noqa: PTH113
        return settings[0], settings[1:]
    return None, settings
