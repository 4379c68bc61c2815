"""Turns surveys of a model on D data sets into figures for its layers and its E experts."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from moe_train.analysis import routes
from moe_train.analysis.survey import LayerSurvey, Survey
from moe_train.routing.balance import entropy

Row = dict[str, Any]
_PAIRS, _LEAST_TOKENS = 3, 20  # for a layer, and of an expert for it to be in one


def joined(surveys: Mapping[str, Survey]) -> Survey:
    ids, positions, layers = zip(*surveys.values(), strict=True)
    together = {}
    for block in layers[0]:
        *by_token, saliency = zip(*(own[block] for own in layers), strict=True)
        together[block] = LayerSurvey._make(
            [*map(torch.cat, by_token), torch.stack(saliency).sum(0)]
        )
    return Survey(torch.cat(ids), torch.cat(positions), together)


def layer_rows(surveys: Mapping[str, Survey]) -> Iterator[Row]:
    whole = joined(surveys)
    for block, layer in whole.layers.items():
        shares = layer.by_expert() / layer.by_expert().sum()
        by_id, by_none = routes.explained_by_id(layer.chosen(), whole.ids)
        yield {
            "layer": block,
            "max_load": float(shares.max()) * layer.experts,
            "load_entropy": float(entropy(shares)) / math.log(max(2, layer.experts)),
            "entropy": float(layer.entropy.nanmean()),
            "idle": int((shares == 0).sum()),
            "specialisation": routes.specialisation(_shares_of_tokens(surveys, block)),
            "explained_by_id": by_id,
            "explained_by_load": by_none,
        }


def expert_rows(surveys: Mapping[str, Survey], spell: Callable[[int], str]) -> Iterator[Row]:
    whole = joined(surveys)
    for block, layer in whole.layers.items():
        counts, by_data = layer.by_expert(), _shares_of_tokens(surveys, block)
        preferences, preferred = (by_data / by_data.sum(0)).max(0)
        for expert, ids in enumerate(routes.typical_tokens(layer.chosen(), whole.ids)):
            yield {
                "layer": block,
                "expert": expert,
                "share": float(counts[expert] / counts.sum()),
                "saliency": float(layer.saliency[expert] / counts[expert].clamp_min(1)),
                "tokens_taken": dict(zip(surveys, by_data[:, expert].tolist(), strict=True)),
                "prefers": list(surveys)[preferred[expert]] if counts[expert] else None,
                "preference": float(preferences[expert]),
                "tokens": list(map(spell, ids)),
            }


def pair_rows(surveys: Mapping[str, Survey]) -> Iterator[Row]:
    """The experts whose choices correlate most, for each layer that takes several."""
    for block, layer in joined(surveys).layers.items():
        chosen = layer.chosen()
        is_common = chosen.sum(0) >= _LEAST_TOKENS
        correlations = torch.atleast_2d(chosen.T.float().corrcoef()).nan_to_num(0).triu(1)
        correlations *= is_common & is_common[:, None]
        best = correlations.flatten().topk(min(_PAIRS, layer.experts))
        for correlation, place in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            pair = chosen[:, list(divmod(place, layer.experts))]
            if correlation > 0:
                yield {
                    "layer": block,
                    "experts": list(divmod(place, layer.experts)),
                    "correlation": correlation,
                    "together": float(pair.all(1).sum() / pair.any(1).sum()),
                }


def differences(ours: LayerSurvey, theirs: LayerSurvey) -> Row:
    """On the same tokens. `same_choices` needs experts that are numbered alike."""
    is_alike = ours.experts == theirs.experts
    table = torch.zeros(ours.experts + 1, theirs.experts + 1, dtype=torch.float64)
    table.index_put_((ours.heaviest(), theirs.heaviest()), table.new_ones(()), accumulate=True)
    return {
        "same_choices": routes.saturation(theirs.chosen(), ours.chosen()) if is_alike else math.nan,
        "agreement": routes.specialisation(table),
    }


def _shares_of_tokens(surveys: Mapping[str, Survey], block: int) -> Tensor:
    """[D, E] the share of each data set's tokens that each expert takes."""
    return torch.stack([own.layers[block].by_expert() / len(own.ids) for own in surveys.values()])
