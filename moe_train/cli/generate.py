"""Continue a prompt, or complete each row of a file, with any model."""

import argparse
from typing import Any

import moe_train
from moe_train.cli.sampling import add_sampling, check_sampling
from moe_train.config.seams import REWARDS
from moe_train.errors import UserError
from moe_train.inference.options import ENCODING_KEYS, FILE_KEYS, check_samples
from moe_train.startup import importing
from moe_train.tracking.notices import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sampling(parser, max_new_tokens=128)
    asked = parser.add_mutually_exclusive_group()
    asked.add_argument("--prompt", metavar="TEXT", default="", help="default: a new document")
    asked.add_argument(
        "--prompts",
        metavar="FILE",
        action="append",
        help="rows with a prompt or a conversation: a file, folder, glob or hub dataset; may be "
        "repeated",
    )
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="answer a string as a user's turn; default: only the prompt of a row, and only if "
        "the model has a chat template",
    )
    files = parser.add_argument_group("with --prompts")
    files.add_argument(
        "--out", metavar="OUT.jsonl", help="the rows with their completions; a stopped job goes on"
    )
    files.add_argument("--samples", metavar="N", type=int, help="completions a row; default: 1")
    files.add_argument(
        "--reward",
        metavar="NAME",
        help=f"score them: {', '.join(REWARDS.built_in)} or package.module:function",
    )
    files.add_argument("--best", metavar="SFT.jsonl", help="keep each row's best, as training data")
    files.add_argument(
        "--min-reward", metavar="X", type=float, help="the least that --best takes; default: over 0"
    )


def run(
    run: str,
    settings: list[str],
    prompt: str,
    prompts: list[str] | None,
    chat: bool | None,
    **options: Any,
) -> None:
    of_files = {
        name: options.pop(name) for name in ("out", "samples", "reward", "best", "min_reward")
    }
    given = {name: value for name, value in of_files.items() if value is not None}
    if prompts is None and given:
        raise UserError(f"--{next(iter(given)).replace('_', '-')} goes with --prompts")
    if prompts and "out" not in given:
        raise UserError("--prompts needs --out, the file to write")
    if chat is False and options["system"] is not None:
        raise UserError("a system prompt needs the chat template; leave --no-chat out")
    check_sampling(options, settings, FILE_KEYS if prompts else ENCODING_KEYS)
    samples = given.get("samples", 1)
    check_samples(
        samples, options["temperature"], *(of_files[n] for n in ("reward", "best", "min_reward"))
    )
    with importing():
        from moe_train.engines.distributed.host import return_large_blocks

    return_large_blocks()
    if prompts is None:
        print(printable(moe_train.generate(run, prompt, *settings, chat=bool(chat), **options)))
        return
    out = given.pop("out")
    result = moe_train.generate_file(run, prompts, out, *settings, chat=chat, **given, **options)
    mean = "" if result.mean_reward is None else f", mean reward {result.mean_reward:.4g}"
    print(printable(f"{result.out}: {result.rows:,} row(s){mean}"))
    if result.kept is not None:
        kept = (
            f"the best of {result.kept:,} row(s)" if result.kept else "no row to keep; not written"
        )
        print(printable(f"{given['best']}: {kept}"))
