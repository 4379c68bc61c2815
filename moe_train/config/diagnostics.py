"""The sections that say how a run is watched: `alarms`, `recovery` and `dynamics`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from moe_train.config.fields import Count, Positive, Section, Size, Text, listed

# The graver first, since they tend to cause the others.
AlarmKind = Literal[
    "not_finite",
    "diverged",
    "mismatch",
    "entropy_collapse",
    "no_signal",
    "collapse",
    "gate_collapse",
    "router_logits",
    "no_gradient",
    "dead_experts",
    "dropped",
    "undecided",
    "loss_spike",
]


class AlarmsConfig(Section):
    ignore: Annotated[list[AlarmKind], BeforeValidator(listed)] = Field(default_factory=list)
    """Kinds of alarm that are never raised."""
    spike_size: Positive = 8.0
    """A spike is a loss this many mean deviations above its running mean."""


class RecoveryConfig(Section):
    max_rollbacks: Count = 0
    """How many times the run may roll back to a checkpoint and skip the bad batches. 0 is off."""
    non_finite_steps: Size = 3
    """This many consecutive non-finite steps cause a rollback, as one loss spike does."""
    lookback: Count = 1
    """How many steps before the first bad one also have their batches skipped."""


class DynamicsConfig(Section):
    enabled: bool = True
    """At each checkpoint, save what the model does with a fixed batch of validation text."""
    modules: Annotated[list[Text], BeforeValidator(listed)] | None = None
    """Modules whose activations, weights and gradients are saved: name suffixes, with wildcards. \
Default: attention's output and the feed-forward layer of the middle and last blocks, if small."""
    rows: Size | None = None
    """Sequences in the probe batch. Default: as many as in a step, up to 8,192 tokens."""
    training_batch: bool = False
    """Save the same for the step's own training batch."""
