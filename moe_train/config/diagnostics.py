"""The sections that say how a run is watched: `alarms`, `recovery` and `dynamics`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from moe_train.config.fields import Count, Positive, Section, Size, Text, listed

# The graver first, since they tend to cause the others.
AlarmKind = Literal[
    "not_finite",
    "diverged",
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
    """How many of the loss's recent deviations above its recent mean make a spike."""


class RecoveryConfig(Section):
    max_rollbacks: Count = 0
    """How often the run may go back to a checkpoint and skip the offending rows. 0 is off."""
    non_finite_steps: Size = 3
    """This many in a row call for a rollback, as one spike does."""
    lookback: Count = 1
    """Steps before the first bad one whose rows are skipped too."""


class DynamicsConfig(Section):
    enabled: bool = True
    """At each checkpoint, save what the model does with a fixed batch of validation text."""
    modules: Annotated[list[Text], BeforeValidator(listed)] | None = None
    """Those whose activations, weights and gradients are saved: ends of names, with wildcards. \
Default: attention's output and the feed-forward layer, in the middle and last blocks, if small."""
    rows: Size | None = None
    """In the probe batch. Default: those of a step, up to 8,192 tokens."""
    training_batch: bool = False
    """Save the same for the step's own rows."""
