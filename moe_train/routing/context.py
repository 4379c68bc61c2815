"""What the feed-forward slot is not given, and what it has no way to return."""

from torch import Tensor

from moe_train.records import RoutingRecord


class RoutingContext:
    """One layer's, for one micro-batch, through its backward pass.

    A record replaces the one before it, so a layer that is recomputed counts nothing twice. A
    layer never names itself here, so that one compiled graph serves them all.
    """

    record: RoutingRecord  # once the layer has run

    def __init__(self, valid: Tensor) -> None:
        self.valid = valid  # [R, L]
