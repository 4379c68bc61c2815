"""What the feed-forward slot is not given, and what it has no way to return."""

from torch import Tensor

from moe_train.records import RoutingRecord


class RoutingContext:
    """Lives for one micro-batch, through its backward pass.

    A record replaces the one before it, so a layer that is recomputed counts nothing twice.
    """

    def __init__(self, valid: Tensor) -> None:
        self.valid = valid  # [R, L]
        self.records: dict[int, RoutingRecord] = {}  # by block number
