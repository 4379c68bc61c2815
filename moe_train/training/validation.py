"""The objective's loss on held-out text."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from moe_train.config.batching import Batching
from moe_train.data.packing import pack
from moe_train.data.sampler import evenly_spaced, validation_batches
from moe_train.data.store import Store
from moe_train.diagnostics.metrics import perplexity
from moe_train.engines.distributed.ranks import Ranks
from moe_train.flat_vectors import flattened, unflattened
from moe_train.models.isolation import Observe, isolated
from moe_train.objectives.objective import Objective
from moe_train.objectives.roles import Baselines, Likelihood, Study
from moe_train.objectives.score import Score, assessed, total_of
from moe_train.records import Batch

_STUDIED_ROWS = 16


def validation_metrics(
    observe: Observe,
    model: PreTrainedModel,
    objective: Objective,
    stores: Mapping[str, Store],
    batching: Batching,
    ranks: Ranks,
    of_routing: Callable[[Tensor], dict[str, float]] = lambda _: {},
    own_part: Callable[[Batch], Batch] = lambda batch: batch,
) -> dict[str, float]:
    """Over every token of every source and, if there are several, for each.

    `observe` calls a function on a batch, as a forward pass without gradients. `of_routing`
    gives further metrics from the tokens that each expert took, [M, E].
    """
    seq_len, in_pairs = objective.config.data.seq_len, objective.config.data.pairs
    assess = partial(assessed, objective, model, own_part=own_part)
    totals: list[Score] = []
    for store in stores.values():
        batches = validation_batches(store, seq_len, batching, ranks.rank)
        apart = (isolated(model, [batch], ranks.max, in_pairs) for batch in batches)
        own = total_of(observe(assess, part) for parts in apart for part in parts)
        totals.append(unflattened(ranks.sum(flattened(own)), own))
    sizes = [max(1, store.scored_bytes(seq_len)) for store in stores.values()]
    overall = total_of(totals)
    parts = [("val", overall, sum(sizes))]
    if len(stores) > 1:
        parts += zip((f"val/{name}" for name in stores), totals, sizes, strict=True)
    metrics = {}
    for prefix, total, text_bytes in parts:
        metrics[f"{prefix}/loss"] = loss = total.mean_loss if total.terms.any() else math.nan
        if isinstance(objective, Likelihood):
            metrics[f"{prefix}/perplexity"] = perplexity(loss)
        if isinstance(objective, Likelihood) and objective.scores_all_text:
            metrics[f"{prefix}/bits_per_byte"] = total.loss.item() / math.log(2) / text_bytes
        if objective.config.model.paths.enabled:
            metrics[f"{prefix}/path_cost"] = (total.path_cost / total.tokens).item()
    metrics |= objective.metrics("val", overall.tallies, overall.terms) | of_routing(overall.counts)
    if isinstance(objective, Study):
        sample = pack(evenly_spaced(stores.values(), seq_len, _STUDIED_ROWS), seq_len)
        metrics |= observe(partial(objective.study, model), sample)
    return metrics


def baseline_metrics(
    objective: Objective, train: Iterable[Store], val: Iterable[Store]
) -> dict[str, float]:
    return objective.baselines(train, val) if isinstance(objective, Baselines) else {}
