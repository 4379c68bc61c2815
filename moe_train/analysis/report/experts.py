"""What the routers do with the probe batch: specialisation, and text coloured by its routes."""

import colorsys
import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from moe_train.analysis import routes
from moe_train.analysis.learning import expert_rows
from moe_train.checkpoint.dynamics import Dynamics
from moe_train.tracking.notices import without_controls

_TOKENS_SHOWN, _SOURCES_SHOWN, _EXPERTS_SHOWN, _LAYERS_WITH_TEXT = 160, 4, 32, 3
PATH_COLORS = {
    "fast": "#ffffff",
    "standard": "#deebf7",
    "expert": "#9ecae1",
    "deep": "#fdbe85",
    "ultra_deep": "#fb6a4a",
}


class Sample(NamedTuple):
    title: str
    legend: list[tuple[str, str]]
    passages: dict[str, list[tuple[str, str, str]]]  # by source: a token, its colour and its route


class Specialisation(NamedTuple):
    title: str
    figure: float  # NaN with one source
    rows: list[dict[str, Any]]
    hidden: int  # experts left out of `rows`


def specialisations(dynamics: Dynamics) -> list[Specialisation]:
    by_router: dict[tuple[int, str], list[dict[str, Any]]] = defaultdict(list)
    found = []
    for row in expert_rows(dynamics):
        tokens = list(map(without_controls, row["tokens"]))
        by_router[row["layer"], row["router"]].append(row | {"tokens": tokens})
    for key, router in dynamics.index.routers.items():
        chosen, sources = routes.chosen_in(dynamics, key), dynamics["probe/sources"]
        counts = routes.counts_by_source(chosen, sources, len(dynamics.index.sources))
        rows = sorted(by_router[router.layer, router.name], key=lambda row: -row["share"])
        shown, hidden = rows[:_EXPERTS_SHOWN], len(rows[_EXPERTS_SHOWN:])
        title = f"Layer {router.layer}, {router.name}"
        found.append(Specialisation(title, routes.specialisation(counts), shown, hidden))
    return found


def samples(dynamics: Dynamics, troubled: set[int]) -> list[Sample]:
    """For a few layers, any with alarms first."""
    index = dynamics.index
    layers = sorted({router.layer for router in index.routers.values()})
    spread = [layers[len(layers) // 2], layers[0], layers[-1]] if layers else []
    shown = list(dict.fromkeys([*sorted(troubled & {*layers}), *spread]))[:_LAYERS_WITH_TEXT]
    return [
        _sample(dynamics, key)
        for layer in shown
        for key, router in index.routers.items()
        if router.layer == layer
    ]


def _sample(dynamics: Dynamics, key: str) -> Sample:
    index, router = dynamics.index, dynamics.index.routers[key]
    ids, sources, positions = (dynamics[f"probe/{k}"] for k in ("ids", "sources", "positions"))
    choice, first_pass = torch.full_like(ids, router.experts), f"probe/routes/{key}/0"
    if f"{first_pass}/tokens" in dynamics:  # not if every token took a path without experts
        places, indices, weights = (
            dynamics[f"{first_pass}/{part}"] for part in ("tokens", "indices", "weights")
        )
        heaviest = weights.where(indices < router.experts, -math.inf).argmax(1, keepdim=True)
        choice[places] = indices.gather(1, heaviest)[:, 0].long()
    if router.paths:
        styles = [(PATH_COLORS[name], name) for name in router.paths]
    else:
        styles = [(pastel(n), f"expert {router.first + n}") for n in range(router.experts)]
    styles.append(("#ffffff", "no expert"))
    passages = {}
    for source in sources.unique().tolist()[:_SOURCES_SHOWN]:
        passage: list[tuple[str, str, str]] = []
        for place in (sources == source).nonzero()[:_TOKENS_SHOWN, 0].tolist():
            if passage and not positions[place]:  # another document, or another row
                passage.append(("\n\n", "none", ""))
            shade, route = styles[int(choice[place])]
            passage.append((without_controls(index.pieces[int(ids[place])]), shade, route))
        passages[index.sources[source]] = passage
    legend = [(name, shade) for shade, name in styles[:-1]] if router.paths else []
    by = "path" if router.paths else f"heaviest {router.group or ''} expert".replace("  ", " ")
    return Sample(f"Layer {router.layer}, by each token's {by}", legend, passages)


def pastel(number: int) -> str:
    """The golden ratio keeps neighbouring numbers far apart in hue."""
    channels = colorsys.hls_to_rgb(number * 0.618034 % 1, 0.86 - 0.07 * (number % 3), 0.7)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
