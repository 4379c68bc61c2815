"""Talk with a model. Ctrl-C stops an answer, and Ctrl-D ends the conversation."""

import argparse
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import moe_train
from moe_train.cli.sampling import add_sampling, check_sampling
from moe_train.errors import UserError
from moe_train.inference.options import ENCODING_KEYS
from moe_train.startup import importing
from moe_train.tracking.notices import printable

if TYPE_CHECKING:
    from moe_train.inference.chat import Chat

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sampling(parser, max_new_tokens=1024)


def run(run: str, settings: list[str], **options: Any) -> None:
    check_sampling(options, settings, ENCODING_KEYS)
    with importing():
        from moe_train.engines.distributed.host import return_large_blocks

    return_large_blocks()
    with moe_train.chat(run, *settings, **options) as chat:
        if sys.stdin.isatty():
            _talk(chat)
        else:
            _answer_piped_lines(chat)


def _talk(chat: "Chat") -> None:
    if find_spec("readline"):
        import_module("readline")  # which gives `input` editing keys and a history
    logger.info("Ctrl-C stops an answer, and Ctrl-D ends the conversation")
    while True:
        try:
            text = input("> ")
            if text.strip():
                with _stopping_at_interrupt(chat):
                    _answer(chat, text)
        except EOFError:
            print()
            return
        except (UserError, UnicodeDecodeError) as error:  # the conversation so far is kept
            logger.warning("%s", error)


def _answer_piped_lines(chat: "Chat") -> None:
    # Line by line, so that another program can wait for each answer.
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            text = line.decode("utf-8-sig").rstrip("\r\n")
            if text.strip():
                _answer(chat, text)
        except (UserError, UnicodeDecodeError) as error:
            raise UserError(f"standard input, line {number}: {error}") from error


def _answer(chat: "Chat", text: str) -> None:
    chat.ask(text, lambda piece: print(printable(piece), end="", flush=True))
    print(flush=True)
    if chat.was_cut_off:
        logger.info("the answer was cut off by --max-new-tokens, or by the end of the context")


@contextmanager
def _stopping_at_interrupt(chat: "Chat") -> Iterator[None]:
    """Have Ctrl-C end the answer between two tokens. A second one ends the program, as usual."""

    def stop(*_: object) -> None:
        chat.stop()
        signal.signal(signal.SIGINT, usual)

    usual = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
