"""Refuses data of which an objective would score nothing, since that would show as a loss of 0."""

from collections.abc import Collection

import torch

from moe_train.data.sampler import spaced_batches
from moe_train.data.store import Store
from moe_train.errors import UserError
from moe_train.objectives.objective import Objective
from moe_train.objectives.roles import DataCheck

_CHECKED_ROWS = 2**16


def check_data(objective: Objective, part: str, stores: Collection[Store]) -> None:
    if isinstance(objective, DataCheck):
        objective.check_data(part, stores)
    if unscored_part(objective, stores) is not None:
        name = objective.config.objective.name
        raise UserError(f"the {part} data gives objective.name={name} no token to score; add text")


def unscored_part(objective: Objective, stores: Collection[Store]) -> int | None:
    """Return the number of a part of the loss that has no term, if there is one."""
    counts = torch.zeros(())
    for batch in spaced_batches(stores, objective.config.data.seq_len, _CHECKED_ROWS):
        counts = counts + objective.count(objective.prepare(batch))
        if counts.all():
            return None
    return int(counts.argmin())
