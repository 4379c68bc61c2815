"""What a step must know of its global batch before any forward pass, in one all-reduce."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_train.engines.distributed.ranks import Ranks
from moe_train.flat_vectors import flattened, unflattened
from moe_train.objectives.objective import Objective
from moe_train.records import Batch


class Counts(NamedTuple):
    terms: Tensor  # that the objective scores
    tokens: Tensor  # at least 1
    first_rows: Tensor  # of each of this rank's micro-batches


def count(objective: Objective, batches: list[Batch], ranks: Ranks) -> Counts:
    sizes = torch.tensor([len(batch.valid) for batch in batches])
    sizes = sizes.to(ranks.device, non_blocking=True)
    # Of the ranks that share sequences, the first counts them.
    first = ranks.rank - (part.group.rank() if (part := batches[0].part) else 0)
    own = (
        torch.stack([objective.count(batch) for batch in batches]).sum(0),
        torch.stack([batch.valid.sum() for batch in batches]).sum(),
        sizes.sum()
        * (first == ranks.rank)
        * (torch.arange(ranks.size, device=ranks.device) == first),
    )
    terms, tokens, rows = unflattened(ranks.sum(flattened(own)), own)
    first_rows = rows[:first].sum().long() + sizes.cumsum(0) - sizes
    return Counts(terms, tokens.long().clamp_min(1), first_rows)
