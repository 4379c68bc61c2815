"""Turns a model's surveys of D data sets into tables of its layers and its E experts."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_train.analysis import routes
from moe_train.analysis.survey import LayerSurvey, Survey
from moe_train.errors import UserError
from moe_train.routing.balance import entropy

TableRow = dict[str, Any]
Surveys = Mapping[str, Survey]  # by data set
Spell = Callable[[int], str]  # gives a token id's text

_PAIRS_PER_LAYER = 3
_LEAST_TOKENS = 20  # of an expert, for it to be in a pair


class RoutingTables(NamedTuple):
    layers: list[TableRow]
    experts: list[TableRow]
    pairs: list[TableRow]


def routing_tables(surveys: Surveys, spell: Spell, against: Surveys | None) -> RoutingTables:
    """Return the tables. `against` has another model's surveys of the same tokens, if any."""
    whole = Survey.joined(list(surveys.values()))
    tables = RoutingTables([], [], [])
    for block, layer in whole.layers.items():
        tokens_taken = {
            name: survey.layers[block].by_expert() / len(survey.ids)
            for name, survey in surveys.items()
        }
        tables.layers.append(_layer_row(block, layer, whole.ids, tokens_taken))
        tables.experts.extend(_expert_rows(block, layer, whole.ids, tokens_taken, spell))
        tables.pairs.extend(_pair_rows(block, layer))
    if against is not None:
        others = Survey.joined(list(against.values())).layers
        if list(others) != list(whole.layers):
            raise UserError(
                f"the models have experts in other layers: {list(whole.layers)} and {list(others)}"
            )
        for row in tables.layers:
            row |= _agreement(whole.layers[row["layer"]], others[row["layer"]])
    return tables


def _layer_row(
    block: int, layer: LayerSurvey, ids: Tensor, tokens_taken: Mapping[str, Tensor]
) -> TableRow:
    shares = layer.by_expert() / layer.by_expert().sum()
    by_id, by_load = routes.explained_by_id(layer.chosen(), ids)
    return {
        "layer": block,
        "max_load": float(shares.max()) * layer.experts,
        "load_entropy": float(entropy(shares)) / math.log(max(2, layer.experts)),
        "entropy": float(layer.entropy.nanmean()),
        "idle": int((shares == 0).sum()),
        "specialisation": routes.specialisation(torch.stack(list(tokens_taken.values()))),
        "explained_by_id": by_id,
        "explained_by_load": by_load,
    }


def _expert_rows(
    block: int, layer: LayerSurvey, ids: Tensor, tokens_taken: Mapping[str, Tensor], spell: Spell
) -> Iterator[TableRow]:
    """Yield a row for each expert. `tokens_taken` has their shares of each data set's tokens."""
    counts = layer.by_expert()
    names = list(tokens_taken)
    taken = torch.stack(list(tokens_taken.values()))  # [D, E]
    preferences, preferred = (taken / taken.sum(0)).max(0)
    for expert, typical_ids in enumerate(routes.typical_tokens(layer.chosen(), ids)):
        yield {
            "layer": block,
            "expert": expert,
            "share": float(counts[expert] / counts.sum()),
            "saliency": float(layer.saliency[expert] / counts[expert].clamp_min(1)),
            "tokens_taken": dict(zip(names, taken[:, expert].tolist(), strict=True)),
            "prefers": names[preferred[expert]] if counts[expert] else None,
            "preference": float(preferences[expert]),
            "tokens": list(map(spell, typical_ids)),
        }


def _pair_rows(block: int, layer: LayerSurvey) -> Iterator[TableRow]:
    """Yield the pairs of experts whose choices correlate most."""
    chosen = layer.chosen()
    is_common = chosen.sum(0) >= _LEAST_TOKENS
    correlations = torch.atleast_2d(chosen.T.float().corrcoef()).nan_to_num(0).triu(1)
    correlations *= is_common & is_common[:, None]
    best = correlations.flatten().topk(min(_PAIRS_PER_LAYER, layer.experts))
    for correlation, place in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        if correlation > 0:
            pair = list(divmod(place, layer.experts))
            yield {
                "layer": block,
                "experts": pair,
                "correlation": correlation,
                "together": float(chosen[:, pair].all(1).sum() / chosen[:, pair].any(1).sum()),
            }


def _agreement(layer: LayerSurvey, other: LayerSurvey) -> TableRow:
    """Compare two layers' routes of the same tokens."""
    same_choices = math.nan
    if layer.experts == other.experts:
        same_choices = routes.saturation(other.chosen(), layer.chosen())
    counts = torch.zeros(layer.experts + 1, other.experts + 1, dtype=torch.float64)
    counts.index_put_((layer.heaviest(), other.heaviest()), counts.new_ones(()), accumulate=True)
    return {"same_choices": same_choices, "agreement": routes.specialisation(counts)}


def specialists(experts: list[TableRow], count: int) -> list[TableRow]:
    """Return, for each data set, the experts whose share of it most exceeds that of any other."""

    def lead(row: TableRow) -> float:
        first, second, *_ = sorted(row["tokens_taken"].values(), reverse=True)
        return float(first - second)

    ranked = sorted(experts, key=lead, reverse=True)
    chosen = []
    for name in experts[0]["tokens_taken"]:
        chosen += [row for row in ranked if row["prefers"] == name][:count]
    return chosen
