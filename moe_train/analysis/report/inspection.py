"""The page of `moe-train inspect`."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from moe_train.analysis.inspection import Row
from moe_train.analysis.report.charts import Chart, Line, chart, color
from moe_train.analysis.report.experts import Sample, pastel
from moe_train.analysis.survey import Survey
from moe_train.tracking.notices import without_controls

_TOKENS_SHOWN, _SPECIALISTS, _PAIRS = 200, 8, 12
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


class Map(NamedTuple):
    title: str
    note: str
    legend: list[tuple[str, str]]
    rows: dict[int, list[tuple[str, str]]]  # by layer: each expert's colour and description


def inspection_page(
    names: tuple[str, str | None],
    surveys: Mapping[str, Survey],
    tables: tuple[list[Row], list[Row], list[Row]],
    spell: Callable[[int], str],
) -> dict[str, Any]:
    """`names` are the model's and the other one's. `tables` are the layers, experts and pairs."""
    layers, experts, pairs = tables
    by_layer = {n: list(own) for n, own in groupby(experts, key=lambda row: row["layer"])}
    shown = max(layers, key=lambda row: np.nan_to_num(row["specialisation"]))["layer"]
    blocks = dict.fromkeys([shown, layers[0]["layer"], layers[-1]["layer"]])
    return {
        "title": without_controls(names[0]),
        "against": names[1] and without_controls(names[1]),
        "tokens": {name: len(own.ids) for name, own in surveys.items()},
        "maps": list(_maps(by_layer, list(surveys))),
        "charts": list(_charts(layers)),
        "specialists": specialists(experts, _SPECIALISTS) if len(surveys) > 1 else [],
        "pairs": sorted(pairs, key=lambda row: -row["correlation"])[:_PAIRS],
        "samples": [_sample(surveys, block, spell) for block in blocks],
        "experts": by_layer,
    }


def specialists(experts: list[Row], count: int) -> list[Row]:
    """For each data set, those that take most of its tokens beyond their share of any other's."""

    def lead(row: Row) -> float:
        first, second, *_ = sorted(row["tokens_taken"].values(), reverse=True)
        return float(first - second)

    ranked = sorted(experts, key=lead, reverse=True)
    names = experts[0]["tokens_taken"]
    return [row for name in names for row in [r for r in ranked if r["prefers"] == name][:count]]


def _charts(layers: list[Row]) -> Iterator[Chart]:
    for title, (note, series) in _CHARTS.items():
        values = {key: np.array([row.get(key, math.nan) for row in layers]) for key in series}
        numbers = np.array([row["layer"] for row in layers])
        lines = [
            Line(label, color(n), numbers, values[key], dots=True)
            for n, (key, label) in enumerate(series.items())
            if np.isfinite(values[key]).any()
        ]
        if lines:
            yield chart(title, note, lines, unit="layer", limits=(0, None))


def _maps(by_layer: dict[int, list[Row]], names: list[str]) -> Iterator[Map]:
    def cells(shade: Callable[[Row, list[Row]], str]) -> dict[int, list[tuple[str, str]]]:
        return {
            n: [(shade(row, own), _described(row)) for row in own] for n, own in by_layer.items()
        }

    def preference(row: Row, _: list[Row]) -> str:
        strength = (len(names) * row["preference"] - 1) / (len(names) - 1)
        return _faded(color(names.index(row["prefers"])), strength) if row["prefers"] else "#fff"

    def relative(key: str, shade: str) -> Callable[[Row, list[Row]], str]:
        return lambda row, layer: _faded(shade, row[key] / (max(r[key] for r in layer) or 1))

    if len(names) > 1:
        legend = [(name, color(number)) for number, name in enumerate(names)]
        note = (
            "A row is a layer and a cell an expert, the stronger the more it prefers one data set."
        )
        yield Map("Preference", note, legend, cells(preference))
    yield Map("Load", "Beside the layer's busiest.", [], cells(relative("share", color(8))))
    note = "Routing weight times the norm of the output, beside the layer's largest."
    yield Map("Saliency", note, [], cells(relative("saliency", color(6))))


def _faded(shade: str, strength: float) -> str:
    return f"{shade}{round(255 * np.nan_to_num(strength)):02x}"


def _described(row: Row) -> str:
    taken = ", ".join(f"{share:.0%} of {name}" for name, share in row["tokens_taken"].items())
    return f"layer {row['layer']}, expert {row['expert']}: {taken}\n{' | '.join(row['tokens'])}"


def _sample(surveys: Mapping[str, Survey], block: int, spell: Callable[[int], str]) -> Sample:
    passages: dict[str, list[tuple[str, str, str]]] = {}
    for name, (ids, positions, layers) in surveys.items():
        passage = passages[name] = []
        columns = (x[:_TOKENS_SHOWN].tolist() for x in (ids, positions, layers[block].heaviest()))
        for token, position, expert in zip(*columns, strict=True):
            if passage and not position:
                passage.append(("\n\n", "none", ""))
            has_one = expert < layers[block].experts
            style = (pastel(expert), f"expert {expert}") if has_one else ("none", "no expert")
            passage.append((spell(token), *style))
    return Sample(f"Layer {block}, by each token's heaviest expert", [], passages)
