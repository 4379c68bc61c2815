"""Time an MoE layer, its paths, a training step or every command, each beside its peers."""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import moe_train

if TYPE_CHECKING:
    from moe_train.tools.bench.commands import CommandTiming

_COMMAND_ROW = "{:<10}{:<7}{:<18}{:>8}{:>8}{:>10}{:>8}{:>9}{:>8}"
_COMMAND_HEADINGS = "case", "model", "input", "seconds", "units", "in Python", "peer", "speed-up"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="[layer|paths|step|commands] key=value",
        help="which benchmark to run (default: all but commands), then overrides for the step's "
        "config, or words that select commands, such as: eval real large cli",
    )
    parser.add_argument(
        "--shapes",
        metavar="A,B",
        action="extend",
        type=lambda text: text.split(","),
        help="layer shapes to time: coarse, fine, finer or gpu",
    )
    parser.add_argument("--rounds", metavar="N", type=int, help="default: 9, or 3 for commands")
    parser.add_argument("--model", help="the real MoE for commands; default: Granite 3.1 1B-A400M")


def run(settings: list[str], shapes: list[str] | None, **options: Any) -> None:
    if settings[:1] == ["commands"]:
        _print_commands(moe_train.bench("commands", *settings[1:], shapes=shapes, **options))
        return
    names_a_benchmark = settings and "=" not in settings[0]
    bench: Callable[..., Iterable[object]] = partial(moe_train.bench, **options)
    if names_a_benchmark:
        benchmarks = [bench(*settings, shapes=shapes)]
    else:
        benchmarks = [
            bench("layer", shapes=shapes),
            bench("paths", shapes=shapes),
            bench("step", *settings),
        ]
    from moe_train_kernels.bench import HEADER

    for timings in benchmarks:
        print(HEADER, flush=True)
        for timing in timings:
            print(timing, flush=True)
        print()


def _print_commands(timings: Iterable[Any]) -> None:
    print(_COMMAND_ROW.format(*_COMMAND_HEADINGS, "growth"), flush=True)
    for timing in timings:
        print(_COMMAND_ROW.format(*_cells(timing)).rstrip(), flush=True)


def _cells(timing: "CommandTiming") -> list[str]:
    numbers = [
        (timing.cli, "{:.1f}"),
        (timing.seconds / timing.unit, "{:.2f}"),
        (timing.python, "{:.1f}"),
        (timing.peer, "{:.1f}"),
        (timing.peer and timing.peer / timing.seconds, "{:.2f}x"),
        (timing.growth, "{:.1f}x"),
    ]
    cells = ["" if number is None else form.format(number) for number, form in numbers]
    return [timing.case, timing.model, timing.input, *cells]
