"""The arguments that name a config or a model, which several commands share."""

import argparse
import os
import re
from collections.abc import Iterator
from typing import get_args

from moe_train.config.fields import OffloadChoice, Precision
from moe_train.config.loader import PRESETS

_MODEL = "a run, a checkpoint, a transformers or peft folder, or a hub id"
_REVISION = "a hub model's branch, tag or commit"
_EXPERT = r"(\d+):(\d+)"
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="[PRESET|FILE.yaml|RUN] key=value",
        help=f"a preset ({', '.join(PRESETS)}; by default tiny), a config file or a run, "
        "then overrides such as optim.lr=1e-3",
    )


def split_settings(settings: list[str]) -> tuple[str | None, list[str]]:
    """Return the name of the config, if the first argument is one, and the overrides."""
    # Path.exists would raise on an override too long to be a file's name.
    if settings and ("=" not in settings[0] or os.path.exists(settings[0])):  # noqa: PTH110
        return settings[0], settings[1:]
    return None, settings


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="MODEL", help=_MODEL)
    parser.add_argument("--revision", metavar="NAME", help=_REVISION)


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=get_args(Precision),
        help="what to compute in; default: a run's own precision, or the fastest for the model",
    )


def add_offload(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--offload",
        choices=get_args(OffloadChoice),
        default="auto",
        help="where the weights live, as model.offload; default: the fastest place that they fit",
    )


def add_steering(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that change how a model routes."""
    parser.add_argument(
        "--experts-per-token", metavar="K", type=int, help="default: the model's own number"
    )
    parser.add_argument(
        "--ablate",
        metavar="LAYER:EXPERT,...",
        type=_ablations,
        help="experts to switch off, as if pruned; layers and experts count from 0",
    )
    parser.add_argument(
        "--steer",
        metavar="LAYER:EXPERT=BIAS,...",
        type=_biases,
        help="biases to add to experts' router logits",
    )


def _ablations(text: str) -> dict[int, list[int]]:
    ablations: dict[int, list[int]] = {}
    for layer, expert in _entries(text, _EXPERT, "LAYER:EXPERT, as in 3:7,3:12"):
        ablations.setdefault(int(layer), []).append(int(expert))
    return ablations


def _biases(text: str) -> dict[int, dict[int, float]]:
    biases: dict[int, dict[int, float]] = {}
    form = "LAYER:EXPERT=BIAS, as in 3:9=2,5:1=-0.5"
    for layer, expert, bias in _entries(text, f"{_EXPERT}=({_NUMBER})", form):
        in_layer = biases.setdefault(int(layer), {})
        if int(expert) in in_layer:
            raise argparse.ArgumentTypeError(f"{layer}:{expert} is given twice")
        in_layer[int(expert)] = float(bias)
    return biases


def _entries(text: str, pattern: str, form: str) -> Iterator[tuple[str, ...]]:
    """Yield the pattern's groups in each entry of a list with commas."""
    for entry in text.split(","):
        if not (found := re.fullmatch(pattern, entry.strip())):
            raise argparse.ArgumentTypeError(f"{entry!r} is not {form}")
        yield found.groups()


def add_sample(parser: argparse.ArgumentParser, tokens: str) -> None:
    """Add the arguments for a model and the text to study it on."""
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("--revision", metavar="NAME", help=_REVISION)
    about = "a file, folder, glob or hub dataset; may be repeated"
    parser.add_argument("--data", metavar="FILE", action="append", required=True, help=about)
    parser.add_argument(
        "--text-field", metavar="NAME", help="field of --data; default: the run's, or else text"
    )
    parser.add_argument(
        "--encoding", metavar="NAME", help="of --data; default: the run's, or else UTF-8"
    )
    parser.add_argument("--tokens", metavar="N", type=int, default=argparse.SUPPRESS, help=tokens)
    parser.add_argument(
        "--seq-len", metavar="N", type=int, help="sequence length; default: the run's, or else 256"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", metavar="NAME", help="--data's encoding; default: the run's")
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="event tables' decimal mark: . or ,"
    )
    parser.add_argument(
        "--date-format", metavar="FORMAT", help="an event table's date format, such as %%d/%%m/%%Y"
    )
