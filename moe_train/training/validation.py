"""The objective's loss on held-out text."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from moe_train.config.batching import Batching
from moe_train.data.sampler import validation_batches
from moe_train.data.store import TokenStore
from moe_train.diagnostics.metrics import perplexity
from moe_train.engines.ranks import Ranks
from moe_train.objectives import Objective
from moe_train.records import Batch


def validation_metrics(
    loss_sum: Callable[[Batch], Tensor],
    objective: Objective,
    stores: Mapping[str, TokenStore],
    seq_len: int,
    batching: Batching,
    ranks: Ranks,
) -> dict[str, float]:
    """Over every token of every source and, if there are several, for each."""
    sums = torch.zeros(len(stores), 2, dtype=torch.float64, device=ranks.device)
    for totals, store in zip(sums, stores.values(), strict=True):
        for batch in validation_batches(store, seq_len, batching, ranks.rank):
            batch = batch.to(ranks.device)
            totals += torch.stack([loss_sum(batch).double(), objective.count(batch)])
    ranks.sum(sums)
    sizes = [store.info.bytes for store in stores.values()]
    metrics = _named("val", sums.sum(0), sum(sizes))
    if len(stores) > 1:
        for name, totals, size in zip(stores, sums, sizes, strict=True):
            metrics |= _named(f"val/{name}", totals, size)
    return metrics


def _named(prefix: str, totals: Tensor, text_bytes: int) -> dict[str, float]:
    nats, terms = totals.tolist()
    return {
        f"{prefix}/loss": nats / terms,
        f"{prefix}/perplexity": perplexity(nats / terms),
        f"{prefix}/bits_per_byte": nats / math.log(2) / text_bytes,
    }
