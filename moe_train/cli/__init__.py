"""The `moe-train` command. Each subcommand's module parses and prints, and does nothing else.

Its `run` gets the flags as keyword arguments, named as the Python interface names them.
"""

import argparse
import errno
import gc
import os
import re
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from moe_train.errors import TrainingError, UserError
from moe_train.tracking.notices import printable, showing_notices

_NAMES = (
    "train plan data verify bench sweep eval generate chat predict export average inspect prune "
    "analyze report runs doctor"
)
_COMMANDS = {name: import_module(f"{__name__}.{name}") for name in _NAMES.split()}
_SECONDS_FOR_FIRST_RANK = 5


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0, or 2 for a user's mistake, 1 for a run that failed and 130 after Ctrl-C."""
    name, arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    if argv is None:  # the process is ours, so `importing` may freeze what it imports
        gc.freeze()
    for switch in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
        os.environ.setdefault(switch, "0" if sys.stderr.isatty() else "1")
    try:
        with showing_notices():
            _COMMANDS[name].run(**vars(arguments))
    except (UserError, TrainingError, OSError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # The first rank most likely has the same message. If so, its exit ends this wait.
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        print(f"moe-train: error: {printable(str(error))}", file=sys.stderr)
        mistaken_path = getattr(error, "errno", None) in (errno.ENAMETOOLONG, errno.EACCES)
        return 2 if isinstance(error, UserError) or mistaken_path else 1
    except KeyboardInterrupt:
        print("moe-train: interrupted", file=sys.stderr)
        return 130
    return 0


class _OneValue(argparse.Action):
    """Stores an argument. argparse's own action would drop all but a flag's last value."""

    _given: Any = None

    def __call__(
        self, _: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None
    ) -> None:
        if flag and self._given not in (None, value):
            raise argparse.ArgumentError(self, f"given twice, as {self._given} and {value}")
        if flag and value == "" and self.default != "":
            raise argparse.ArgumentError(self, "its value is empty")
        self._given = value
        setattr(namespace, self.dest, value)


def _parse(argv: list[str]) -> tuple[str, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        prog="moe-train", description="Train Mixture-of-Experts language models."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        about = module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.register("action", None, _OneValue)
        module.add_arguments(command)
    # In two stages, since a subparser cannot take flags between its positional arguments.
    if not argv or argv[0] not in _COMMANDS:
        parser.parse_args(argv)
    command = commands.choices[argv[0]]
    arguments, unknown = command.parse_known_intermixed_args(argv[1:])
    if unknown:
        message = f"unrecognized arguments: {' '.join(unknown)}"
        key = re.match(r"--(\w+\.[\w.]+)", unknown[0])
        if key and "settings" in arguments:
            message += f"; a setting is written {key[1]}=VALUE"
        command.error(message)
    return argv[0], arguments
