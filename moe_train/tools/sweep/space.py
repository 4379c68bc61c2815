"""What a sweep varies, and the configs that follow from that. Only `dense_twin` needs torch."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import product
from typing import Any, NamedTuple

from moe_train import limits
from moe_train.config.schema import Config
from moe_train.config.seams import ROUTERS
from moe_train.config.tree import flatten, parse_override
from moe_train.errors import UserError

CASE = "case"  # stands in a point where a key would
_SET_BY_THE_SWEEP = ("run", "run.dir", "run.name", "run.seed", "run.resume")


class Range(NamedTuple):
    low: float
    high: float
    log: bool
    whole: bool

    def ends(self) -> list[str]:
        """Return its two ends, as values for an override."""
        return [f"{end:.0f}" if self.whole else str(end) for end in (self.low, self.high)]


Space = dict[str, list[str] | Range]


class Point(NamedTuple):
    label: str
    overrides: tuple[str, ...]
    identity: str = ""  # of a dense baseline, whose label depends on the rest of the grid

    def folder_name(self, seed: int) -> str:
        """Return a name that is readable, and different for different labels."""
        name = "dense" if self.identity else self.label
        words = re.sub(r"[^A-Za-z0-9.=+-]+", "_", re.sub(r"(\w+\.)+(?=[a-z_]+=)", "", name))
        digest = blake2b((name + self.identity).encode(errors="replace"), digest_size=3).hexdigest()
        return f"{words.strip('._-')[:60]}-{digest}-seed{seed}"


def read_space(vary: Mapping[str, str | Sequence[Any]], cases: Mapping[str, str]) -> Space:
    space: Space = {CASE: list(cases)} if cases else {}
    for key, values in vary.items():
        _check_key(key)
        listed = _read_values(key, values) if isinstance(values, str) else list(map(str, values))
        space[key] = listed if isinstance(listed, Range) else list(dict.fromkeys(listed))
        if not space[key]:
            raise UserError(f"{key} has no values to try; write {key}=A,B")
    return space


def _check_key(key: str) -> None:
    if key == CASE:
        raise UserError(f"{CASE} is no key of the config; give each case with --case NAME=...")
    if key in _SET_BY_THE_SWEEP:
        raise UserError(f"a sweep sets {key} itself; for several seeds, use --seeds")


def _read_values(key: str, text: str) -> list[str] | Range:
    if found := re.fullmatch(r"([-\d.e]*\d)\.\.([-\d.e]+)(:log)?", text):
        try:
            low, high = float(found[1]), float(found[2])
        except ValueError:
            low = high = math.nan
        if not (0 if found[3] else -math.inf) < low < high < math.inf:
            raise UserError(f"{key}={text} must be LOW..HIGH, rising, and above 0 with :log")
        return Range(low, high, bool(found[3]), found[1].isdigit() and found[2].isdigit())
    values = [""]
    depth = 0
    for character in text:  # a comma inside brackets belongs to its value
        depth += (character in "[{") - (character in "]}")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values if value.strip()]


def point_at(values: Mapping[str, Any], cases: Mapping[str, str]) -> Point:
    shown = {
        key: f"{value:.4g}" if isinstance(value, float) else value for key, value in values.items()
    }
    varied = [f"{key}={value}" for key, value in shown.items() if key != CASE]
    try:
        of_case = shlex.split(cases[values[CASE]]) if CASE in values else []
    except ValueError as error:
        raise UserError(f"the case {values[CASE]} has an unclosed quote") from error
    for override in of_case:
        for key in flatten(parse_override(override)):
            _check_key(key)
            if key in values:
                raise UserError(f"the case {values[CASE]} sets {key}, which --vary would replace")
    label = " ".join([*([values[CASE]] if CASE in values else []), *varied])
    return Point(label or "base", (*of_case, *varied))


def check_grid(space: Space) -> None:
    size = math.prod(len(values) for values in space.values() if isinstance(values, list))
    if size > limits.SWEEP_GRID:
        raise UserError(
            f"the grid has {size:,} configs, over the limit of {limits.SWEEP_GRID:,}; list fewer "
            "values, or search it with --trials N"
        )


def grid(space: Space, cases: Mapping[str, str]) -> Iterator[Point]:
    for key, values in space.items():
        if isinstance(values, Range):
            raise UserError(
                f"{key} has a range, which needs a search; add --trials N, or list values"
            )
    for values_at in product(*space.values()):
        yield point_at(dict(zip(space, values_at, strict=True)), cases)


def dense_twin(config: Config) -> tuple[str, ...]:
    """Return the overrides for a dense model of equal FLOPs per token, the routers' included."""
    model = config.model
    moe = model.moe
    paths = model.paths
    if config.is_fine_tune:
        raise UserError("a dense baseline needs a model that trains from scratch")
    if model.architecture:
        raise UserError(
            "a dense baseline needs our own model; sweep model.architecture over a dense one"
        )
    cost = 1.0
    logits = 0
    if paths.enabled:
        cost = paths.costs(moe)[paths.choices.index(paths.force)] if paths.force else paths.budget
        logits = len(paths.choices)
    logits += sum(pool.experts for pool in moe.pools() if _learns(pool.router))
    routed = len(moe.routed_blocks(model.layers))
    # A unit of an MLP's width has three rows of weights, and a router's logit has one.
    total = routed * (cost * moe.active_size + logits / 3)
    total += (model.layers - routed) * model.mlp_size
    width = max(1, round(total / model.layers))
    return (
        "model.moe=null",
        "model.moe.experts=0",
        "model.paths=null",
        "model.connections=null",
        "balance=null",
        f"model.mlp_size={width}",
    )


def _learns(router: str) -> bool:
    try:
        return bool(ROUTERS.load(router).learns)
    except UserError:  # its own trial will fail and say why, which must not end the sweep
        return True
