"""The objective's loss on held-out text."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from moe_train.config.batching import Batching
from moe_train.data.packing import pack, without_padding
from moe_train.data.sampler import evenly_spaced, validation_batches
from moe_train.data.store import Store
from moe_train.diagnostics.metrics import perplexity
from moe_train.engines.distributed.ranks import Ranks
from moe_train.flat_vectors import flattened, unflattened
from moe_train.models.architectures import architecture_of
from moe_train.models.isolation import Observe, isolated
from moe_train.objectives.objective import Objective
from moe_train.objectives.roles import Baselines, Likelihood, Study
from moe_train.objectives.score import Score, assessed, total_of
from moe_train.progress import tracked
from moe_train.records import Batch

_STUDIED_SEQUENCES = 16
_ALIGNMENT = 16  # positions, to which a batch without its padding is rounded up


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
    """Return the metrics over all tokens of all sources and, if there are several, of each.

    Args:
        observe: calls a function on a batch, as a forward pass without gradients.
        of_routing: gives further metrics from the tokens that each expert took, [M, E].
        own_part: gives this rank's positions of a batch, under sequence parallelism.
    """
    data = objective.config.data
    assess = partial(assessed, objective, model, own_part=own_part)
    multiple = math.lcm(_ALIGNMENT, objective.config.train.sequence_parallel)
    scores = {}
    for name, store in stores.items():
        batches = validation_batches(store, data.seq_len, batching, ranks.rank)
        if _is_blind_to_padding(model, objective):
            batches = (without_padding(batch, multiple) for batch in batches)
        count = math.ceil(
            store.row_count(data.seq_len) / batching.ranks / batching.micro_batch_size
        )
        parts = (
            part
            for batch in tracked("measuring the loss", batches, count)
            for part in isolated(model, [batch], ranks.max, data.pairs)
        )
        local = total_of(observe(assess, part) for part in parts)
        scores[name] = unflattened(ranks.sum(flattened(local)), local)
    text_bytes = {name: max(1, store.scored_bytes(data.seq_len)) for name, store in stores.items()}

    overall = total_of(scores.values())
    metrics = _loss_metrics("val", overall, sum(text_bytes.values()), objective)
    if len(stores) > 1:
        for name, score in scores.items():
            metrics |= _loss_metrics(f"val/{name}", score, text_bytes[name], objective)
    metrics |= objective.metrics("val", overall.tallies, overall.terms)
    metrics |= of_routing(overall.counts)
    if isinstance(objective, Study):
        sequences = evenly_spaced(stores.values(), data.seq_len, _STUDIED_SEQUENCES)
        metrics |= observe(partial(objective.study, model), pack(sequences, data.seq_len))
    return metrics


def _is_blind_to_padding(model: PreTrainedModel, objective: Objective) -> bool:
    """Return whether a score cannot depend on a sequence's length, as noise and capacity do."""
    config = objective.config
    is_plain = config.extension is None and not architecture_of(model.config).is_ours
    return is_plain and (config.objective.name == "causal" or config.objective.samples_batches)


def baseline_metrics(
    objective: Objective, train: Iterable[Store], val: Iterable[Store]
) -> dict[str, float]:
    """Return what the data's statistics alone would score, if the objective can tell."""
    return objective.baselines(train, val) if isinstance(objective, Baselines) else {}


def _loss_metrics(
    prefix: str, score: Score, text_bytes: float, objective: Objective
) -> dict[str, float]:
    has_paths = objective.config.model.paths.enabled
    loss = score.mean_loss if score.terms.any() else math.nan
    metrics = {f"{prefix}/loss": loss}
    if isinstance(objective, Likelihood):
        metrics[f"{prefix}/perplexity"] = perplexity(loss)
        if objective.scores_all_text:
            metrics[f"{prefix}/bits_per_byte"] = score.loss.item() / math.log(2) / text_bytes
    if has_paths:
        metrics[f"{prefix}/path_cost"] = (score.path_cost / score.tokens).item()
    return metrics
