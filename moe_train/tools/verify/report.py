"""What `verify` finds, and how much difference rounding explains."""

from typing import NamedTuple


class Tolerance(NamedTuple):
    loss: float
    gradient: float
    update: float
    tie: float  # the largest change in a token's routing scores that rounding explains


# Adam turns a gradient that is all rounding into a full-size update, so the update's is the widest.
FP32 = Tolerance(loss=1e-5, gradient=1e-5, update=1e-2, tie=1e-5)
SIXTEEN_BIT = Tolerance(loss=5e-3, gradient=5e-2, update=0.5, tie=2e-2)


class StepDifference(NamedTuple):
    """Each difference is relative to the size of the one-process value."""

    step: int
    loss: float  # the largest of the objective's and the auxiliary losses'
    gradients: dict[str, float]  # by component
    update: float  # of the weights and the routers' state
    flipped: int  # tokens that the layout would have routed otherwise
    widest_gap: float  # between such a token's scores and the one process's
    tolerance: Tolerance

    @property
    def mismatches(self) -> list[str]:
        limits = self.tolerance
        checks = {
            "loss": self.loss <= limits.loss,
            **{name: size <= limits.gradient for name, size in self.gradients.items()},
            "update": self.update <= limits.update,
            "routing": self.widest_gap <= limits.tie,
        }
        return [name for name, passed in checks.items() if not passed]


class Verification(NamedTuple):
    ranks: int
    changes: list[str]  # made to the config for the trial
    layouts: dict[str, list[StepDifference]]

    @property
    def failed(self) -> list[str]:
        return [
            name for name, steps in self.layouts.items() if any(step.mismatches for step in steps)
        ]

    @property
    def passed(self) -> bool:
        return not self.failed
