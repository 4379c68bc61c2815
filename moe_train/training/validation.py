"""The objective's loss on held-out text."""

import math
from collections.abc import Callable, Mapping

import torch

from moe_train.config.batching import Batching
from moe_train.data.sampler import validation_batches
from moe_train.data.store import TokenStore
from moe_train.diagnostics.metrics import perplexity
from moe_train.engines.ranks import Ranks
from moe_train.objectives.scoring import Score
from moe_train.records import Batch


def validation_metrics(
    score: Callable[[Batch], Score],
    stores: Mapping[str, TokenStore],
    seq_len: int,
    batching: Batching,
    ranks: Ranks,
    with_paths: bool,
) -> dict[str, float]:
    """Over every token of every source and, if there are several, for each."""
    sums = torch.zeros(len(stores), len(Score._fields), dtype=torch.float64, device=ranks.device)
    for totals, store in zip(sums, stores.values(), strict=True):
        for batch in validation_batches(store, seq_len, batching, ranks.rank):
            totals += score(batch.to(ranks.device)).stacked()
    ranks.sum(sums)
    sizes = [max(1, store.scored_bytes(seq_len)) for store in stores.values()]
    parts = [("val", sums.sum(0), sum(sizes))]
    if len(stores) > 1:
        parts += zip((f"val/{name}" for name in stores), sums, sizes, strict=True)
    metrics = {}
    for prefix, totals, text_bytes in parts:
        total = Score(*totals)
        metrics[f"{prefix}/loss"] = loss = (total.loss / total.terms).item()
        metrics[f"{prefix}/perplexity"] = perplexity(loss)
        metrics[f"{prefix}/bits_per_byte"] = total.loss.item() / math.log(2) / text_bytes
        if with_paths:
            metrics[f"{prefix}/path_cost"] = (total.path_cost / total.tokens).item()
    return metrics
