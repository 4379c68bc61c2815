"""Continue a prompt with any model."""

import argparse
from typing import Any

import moe_train
from moe_train.cli.settings import add_model, add_offload, add_precision
from moe_train.errors import UserError
from moe_train.tracking.notices import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_precision(parser)
    add_offload(parser)
    parser.add_argument("--prompt", metavar="TEXT", default="", help="default: a new document")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, default=128, help="default: 128")
    parser.add_argument("--temperature", type=float, default=0.8, help="default: 0.8; 0 is greedy")
    parser.add_argument("--top-p", type=float, default=argparse.SUPPRESS, help="default: 0.95")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--budget", metavar="COST", type=float, help="mean path cost per token")
    parser.add_argument("--chat", action="store_true", help="answer the prompt as a user's turn")


def run(**options: Any) -> None:
    if options["temperature"] == 0 and "top_p" in options:
        raise UserError("--temperature 0 takes the likeliest token, so --top-p cannot apply")
    from moe_train.engines.distributed.host import return_large_blocks

    return_large_blocks()
    print(printable(moe_train.generate(**options)))
