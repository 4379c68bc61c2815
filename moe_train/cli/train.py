"""Train a model."""

import argparse
import re

import moe_train
from moe_train.cli.settings import add_settings, split_settings
from moe_train.errors import TrainingError, first_line

_OUT_OF_MEMORY = r"can't allocate memory|out of memory|bad_alloc"  # torch's words for it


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
    source, overrides = split_settings(settings)
    try:
        moe_train.train(source, *overrides, deepspeed=deepspeed, fsdp=fsdp)
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or re.search(_OUT_OF_MEMORY, str(error))):
            raise
        raise TrainingError(
            "out of memory; lower train.micro_batch_size or data.seq_len, set "
            "train.activation_checkpointing=true, or choose a parallelism strategy with "
            f"`moe-train plan`. The cause: {first_line(error) or type(error).__name__}"
        ) from error
