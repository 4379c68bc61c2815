"""The arguments that `generate` and `chat` share."""

import argparse
from collections.abc import Sequence
from typing import Any

from moe_train.cli.settings import add_model, add_offload, add_precision, add_steering
from moe_train.errors import UserError
from moe_train.inference.options import Drawing, data_overrides

_TOP_P = 0.95


def add_sampling(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add_model(parser)
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="data.KEY=VALUE",
        help="how prompts are read, such as data.chat_template_kwargs.enable_thinking=false",
    )
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    default = "default: %(default)s"
    parser.add_argument(
        "--max-new-tokens", metavar="N", type=int, default=max_new_tokens, help=default
    )
    parser.add_argument("--min-new-tokens", metavar="N", type=int, default=0, help=default)
    parser.add_argument("--temperature", type=float, default=0.8, help=f"{default}; 0 is greedy")
    parser.add_argument("--top-p", type=float, default=argparse.SUPPRESS, help=f"default: {_TOP_P}")
    parser.add_argument("--seed", type=int, default=0, help=default)
    parser.add_argument("--budget", metavar="COST", type=float, help="mean path cost per token")
    add_steering(parser)
    add_precision(parser)
    add_offload(parser)


def check_sampling(options: dict[str, Any], settings: list[str], keys: Sequence[str]) -> None:
    """Refuse a mistake in those arguments at once, since importing torch takes seconds."""
    if options["temperature"] == 0 and "top_p" in options:
        raise UserError("--temperature 0 takes the likeliest token, so --top-p cannot apply")
    values: dict[str, Any] = {"top_p": _TOP_P} | options
    Drawing(*(values[name] for name in Drawing._fields)).checked()
    data_overrides(settings, keys)
