"""What a step must know of its global batch before any forward pass, in one all-reduce."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_train.engines.distributed.ranks import Ranks
from moe_train.flat_vectors import flattened, unflattened
from moe_train.objectives.objective import Objective
from moe_train.records import Batch


class GlobalCounts(NamedTuple):
    terms: Tensor  # that the objective scores
    tokens: Tensor  # at least 1
    first_rows: Tensor  # where each of this rank's micro-batches starts among all sequences


def global_counts(objective: Objective, batches: list[Batch], ranks: Ranks) -> GlobalCounts:
    """Count over all ranks' prepared micro-batches. The results stay on the device."""
    terms = torch.stack([objective.count(batch) for batch in batches]).sum(0)
    tokens = torch.stack([batch.valid.sum() for batch in batches]).sum()
    sizes = torch.tensor([len(batch.valid) for batch in batches])
    sizes = sizes.to(ranks.device, non_blocking=True)

    # Of the ranks that share sequences, the first counts them.
    part = batches[0].part
    counting_rank = ranks.rank - (part.group.rank() if part else 0)
    sequences = sizes.sum() * (ranks.rank == counting_rank)
    sequences_by_rank = sequences * (torch.arange(ranks.size, device=ranks.device) == ranks.rank)

    local = (terms, tokens, sequences_by_rank)
    terms, tokens, sequences_by_rank = unflattened(ranks.sum(flattened(local)), local)
    on_earlier_ranks = sequences_by_rank[:counting_rank].sum().long()
    first_rows = on_earlier_ranks + sizes.cumsum(0) - sizes
    return GlobalCounts(terms, tokens.long().clamp_min(1), first_rows)
