"""Shows what the routers do with the probe batch: specialisation, and text coloured by route."""

import colorsys
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_train.analysis import routes
from moe_train.analysis.inspection import TableRow
from moe_train.analysis.learning import expert_rows
from moe_train.checkpoint.dynamics import Dynamics
from moe_train.tracking.notices import without_controls

_TOKENS_SHOWN = 160
_SOURCES_SHOWN = 4
_EXPERTS_SHOWN = 32
_LAYERS_WITH_TEXT = 3
PATH_COLORS = {
    "fast": "#ffffff",
    "standard": "#deebf7",
    "expert": "#9ecae1",
    "deep": "#fdbe85",
    "ultra_deep": "#fb6a4a",
}


class Style(NamedTuple):
    color: str
    route: str


Passage = list[tuple[str, str, str]]  # each token's text, colour and route


class Sample(NamedTuple):
    title: str
    legend: list[tuple[str, str]]
    passages: dict[str, Passage]  # by source


class Specialisation(NamedTuple):
    title: str
    value: float  # NaN with one source
    rows: list[TableRow]
    hidden: int  # experts left out of `rows`


def specialisations(dynamics: Dynamics) -> list[Specialisation]:
    """Return a table of the busiest experts for each router."""
    by_router: dict[tuple[int, str], list[TableRow]] = defaultdict(list)
    for row in expert_rows(dynamics):
        tokens = list(map(without_controls, row["tokens"]))
        by_router[row["layer"], row["router"]].append(row | {"tokens": tokens})
    index = dynamics.index
    tables = []
    for key, router in index.routers.items():
        chosen = routes.chosen_in(dynamics, key)
        counts = routes.counts_by_source(chosen, dynamics["probe/sources"], len(index.sources))
        rows = sorted(by_router[router.layer, router.name], key=lambda row: -row["share"])
        table = Specialisation(
            title=f"Layer {router.layer}, {router.name}",
            value=routes.specialisation(counts),
            rows=rows[:_EXPERTS_SHOWN],
            hidden=len(rows[_EXPERTS_SHOWN:]),
        )
        tables.append(table)
    return tables


def samples(dynamics: Dynamics, troubled: set[int]) -> list[Sample]:
    """Return coloured text for a few layers, those with alarms first."""
    routers = dynamics.index.routers
    layers = sorted({router.layer for router in routers.values()})
    spread = [layers[len(layers) // 2], layers[0], layers[-1]] if layers else []
    shown = list(dict.fromkeys([*sorted(troubled & {*layers}), *spread]))[:_LAYERS_WITH_TEXT]
    return [
        _sample(dynamics, key)
        for layer in shown
        for key, router in routers.items()
        if router.layer == layer
    ]


def _sample(dynamics: Dynamics, key: str) -> Sample:
    index = dynamics.index
    router = index.routers[key]
    if router.paths:
        styles = [Style(PATH_COLORS[name], name) for name in router.paths]
        legend = [(style.route, style.color) for style in styles]
        subject = "path"
    else:
        styles = expert_styles(router.experts, router.first)
        legend = []
        subject = f"heaviest {router.group} expert" if router.group else "heaviest expert"

    choices = _heaviest_choices(dynamics, key)
    sources = dynamics["probe/sources"]
    passages = {}
    for source in sources.unique().tolist()[:_SOURCES_SHOWN]:
        places = (sources == source).nonzero()[:_TOKENS_SHOWN, 0]
        ids = dynamics["probe/ids"][places].tolist()
        texts = [without_controls(index.pieces[token]) for token in ids]
        positions = dynamics["probe/positions"][places]
        passages[index.sources[source]] = coloured(texts, positions, choices[places], styles)
    return Sample(f"Layer {router.layer}, by each token's {subject}", legend, passages)


def _heaviest_choices(dynamics: Dynamics, key: str) -> Tensor:
    """Return each token's choice of the largest weight, or the number of choices if it has none."""
    no_choice = dynamics.index.routers[key].experts
    choices = torch.full_like(dynamics["probe/ids"], no_choice)
    first_pass = f"probe/routes/{key}/0"
    if f"{first_pass}/tokens" in dynamics:  # not if every token took a path without experts
        indices = dynamics[f"{first_pass}/indices"]
        weights = dynamics[f"{first_pass}/weights"].where(indices < no_choice, -math.inf)
        heaviest = indices.gather(1, weights.argmax(1, keepdim=True))[:, 0]
        choices[dynamics[f"{first_pass}/tokens"]] = heaviest.long()
    return choices


def coloured(
    texts: Iterable[str], positions: Tensor, choices: Tensor, styles: list[Style]
) -> Passage:
    """Return the tokens in the styles of their choices, with a gap before each document."""
    styles = [*styles, Style("none", "no expert")]
    passage: Passage = []
    for text, position, choice in zip(texts, positions.tolist(), choices.tolist(), strict=True):
        if passage and position == 0:
            passage.append(("\n\n", "none", ""))
        passage.append((text, styles[choice].color, styles[choice].route))
    return passage


def expert_styles(count: int, first: int = 0) -> list[Style]:
    return [Style(_pastel(number), f"expert {first + number}") for number in range(count)]


def _pastel(number: int) -> str:
    """Return a light colour. The golden ratio keeps neighbouring numbers far apart in hue."""
    channels = colorsys.hls_to_rgb(number * 0.618034 % 1, 0.86 - 0.07 * (number % 3), 0.7)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
