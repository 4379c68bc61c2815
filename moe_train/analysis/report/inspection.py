"""The contents of the page of `moe-train inspect`."""

import math
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from moe_train.analysis.inspection import RoutingTables, Spell, Surveys, TableRow, specialists
from moe_train.analysis.report.charts import Chart, Line, chart, color
from moe_train.analysis.report.experts import Sample, coloured, expert_styles
from moe_train.tracking.notices import without_controls

_TOKENS_SHOWN = 200
_SPECIALISTS_SHOWN = 8
_PAIRS_SHOWN = 12
_CHARTS = {
    "Specialisation": (
        "How much an expert that a token takes tells of the token's data set.",
        {"specialisation": ""},
    ),
    "Routing by token id": (
        "The share of the choices that a lookup table gets right.",
        {
            "explained_by_id": "by the token's id",
            "explained_by_load": "the busiest experts for all",
        },
    ),
    "Busiest expert": ("Its load, where 1 is even.", {"max_load": ""}),
    "Entropy": (
        "As a share of the largest possible.",
        {"entropy": "of a token's probabilities", "load_entropy": "of the load"},
    ),
    "Against the other model": (
        "On the same tokens.",
        {"same_choices": "choices that are the same", "agreement": "agreement of heaviest experts"},
    ),
}


_Cells = dict[int, list[tuple[str, str]]]  # by layer: each expert's colour and description


class ExpertMap(NamedTuple):
    title: str
    note: str
    legend: list[tuple[str, str]]
    rows: _Cells


def inspection_page(
    model_name: str, other_name: str | None, surveys: Surveys, tables: RoutingTables, spell: Spell
) -> dict[str, Any]:
    layers = tables.layers
    by_layer = {block: list(rows) for block, rows in groupby(tables.experts, itemgetter("layer"))}
    most_specialised = max(layers, key=lambda row: np.nan_to_num(row["specialisation"]))
    sampled = dict.fromkeys(row["layer"] for row in (most_specialised, layers[0], layers[-1]))
    return {
        "title": without_controls(model_name),
        "against": other_name and without_controls(other_name),
        "tokens": {name: len(survey.ids) for name, survey in surveys.items()},
        "maps": list(_expert_maps(by_layer, list(surveys))),
        "charts": list(_charts(layers)),
        "specialists": specialists(tables.experts, _SPECIALISTS_SHOWN) if len(surveys) > 1 else [],
        "pairs": sorted(tables.pairs, key=lambda row: -row["correlation"])[:_PAIRS_SHOWN],
        "samples": [_sample(surveys, block, spell) for block in sampled],
        "experts": by_layer,
    }


def _charts(layers: list[TableRow]) -> Iterator[Chart]:
    blocks = np.array([row["layer"] for row in layers])
    for title, (note, labels) in _CHARTS.items():
        lines = []
        for number, (metric, label) in enumerate(labels.items()):
            values = np.array([row.get(metric, math.nan) for row in layers])
            if np.isfinite(values).any():
                lines.append(Line(label, color(number), blocks, values, dots=True))
        if lines:
            yield chart(title, note, lines, unit="layer", limits=(0, None))


def _expert_maps(by_layer: dict[int, list[TableRow]], names: list[str]) -> Iterator[ExpertMap]:
    def cells(shade_of: Callable[[TableRow], str]) -> _Cells:
        return {
            block: [(shade_of(row), _description(row)) for row in rows]
            for block, rows in by_layer.items()
        }

    def by_preference(row: TableRow) -> str:
        strength = (len(names) * row["preference"] - 1) / (len(names) - 1)
        return _faded(color(names.index(row["prefers"])), strength) if row["prefers"] else "#fff"

    def beside_largest(metric: str, shade: str) -> _Cells:
        largest = {block: max(row[metric] for row in rows) for block, rows in by_layer.items()}
        return cells(lambda row: _faded(shade, row[metric] / (largest[row["layer"]] or 1)))

    if len(names) > 1:
        legend = [(name, color(number)) for number, name in enumerate(names)]
        note = (
            "A row is a layer and a cell an expert, the stronger the more it prefers one data set."
        )
        yield ExpertMap("Preference", note, legend, cells(by_preference))
    yield ExpertMap("Load", "Beside the layer's busiest.", [], beside_largest("share", color(8)))
    note = "Routing weight times the norm of the output, beside the layer's largest."
    yield ExpertMap("Saliency", note, [], beside_largest("saliency", color(6)))


def _faded(shade: str, strength: float) -> str:
    return f"{shade}{round(255 * np.nan_to_num(strength)):02x}"


def _description(row: TableRow) -> str:
    taken = ", ".join(f"{share:.0%} of {name}" for name, share in row["tokens_taken"].items())
    return f"layer {row['layer']}, expert {row['expert']}: {taken}\n{' | '.join(row['tokens'])}"


def _sample(surveys: Surveys, block: int, spell: Spell) -> Sample:
    passages = {}
    for name, survey in surveys.items():
        layer = survey.layers[block]
        passages[name] = coloured(
            texts=map(spell, survey.ids[:_TOKENS_SHOWN].tolist()),
            positions=survey.positions[:_TOKENS_SHOWN],
            choices=layer.heaviest()[:_TOKENS_SHOWN],
            styles=expert_styles(layer.experts),
        )
    return Sample(f"Layer {block}, by each token's heaviest expert", [], passages)
