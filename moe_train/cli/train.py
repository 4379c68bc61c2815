"""Train a model."""

import argparse

import moe_train
from moe_train.cli.settings import add_settings, split_settings
from moe_train.errors import TrainingError, first_line, is_out_of_memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument(
        "--deepspeed",
        metavar="FILE|NAME",
        help="a DeepSpeed JSON file, or zero0, zero1, zero2, zero2_offload, zero3 or zero3_offload",
    )
    parser.add_argument("--fsdp", action="store_true", help="shard the model with FSDP2")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # from launchers


def run(settings: list[str], deepspeed: str | None, fsdp: bool, local_rank: str | None) -> None:
    config, overrides = split_settings(settings)
    try:
        moe_train.train(config, *overrides, deepspeed=deepspeed, fsdp=fsdp)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        cause = first_line(error) or type(error).__name__
        advice = getattr(error, "__notes__", ())
        raise TrainingError("\n".join([f"out of memory: {cause}", *advice])) from error
