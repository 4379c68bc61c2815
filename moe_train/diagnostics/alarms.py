"""Raises an alarm when a symptom has lasted, and clears it when the symptom has stayed away."""

import copy
import logging
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_train.config.diagnostics import AlarmsConfig
from moe_train.config.routing import MoEConfig, PathsConfig
from moe_train.diagnostics.baseline import Baseline
from moe_train.diagnostics.metrics import even_share, expert_loads, pools_of
from moe_train.diagnostics.policy import PolicyWatch
from moe_train.diagnostics.remedies import Routers, remedy
from moe_train.diagnostics.symptoms import Symptom, gradient_symptoms, numbered, routing_symptoms
from moe_train.objectives.objective import Objective
from moe_train.objectives.on_policy import OnPolicy
from moe_train.objectives.roles import Curriculum, Likelihood, Symptoms
from moe_train.records import RoutingStats, StepResult
from moe_train.tracking.status import Alarm

logger = logging.getLogger(__name__)

# By kind: for how many steps in a row the symptom must last.
_PATIENCE = {
    "collapse": 30,
    "dead_experts": 1,
    "undecided": 200,
    "router_logits": 20,
    "dropped": 50,
    "no_gradient": 20,
    "loss_spike": 1,
    "diverged": 10,
    "gate_collapse": 30,
    "not_finite": 3,
    "entropy_collapse": 10,
    "mismatch": 5,
    "no_signal": 10,
}
_FROM_SCRATCH = Routers()
_CLEARED_AFTER = 20
_MOST_ALARMS = 500
# Dead: under this part of an even share, for this many steps, in which it was due many tokens.
_STARVED = 0.02
_DEAD_STEPS = 200
_DEAD_TOKENS = 1000
_FADED = 0.1  # and under this part of its share in the baseline
_LOSS_MEMORY = 50  # steps
_LEAST_SPIKE = 0.15  # as a share of the mean
_SETTLING_STEPS = 10  # before the running mean is worth comparing with


class Watch:
    """Keeps a run's alarms. It sees the global batch's results, so all ranks decide alike."""

    def __init__(
        self,
        settings: AlarmsConfig,
        layers: Sequence[MoEConfig],
        paths: PathsConfig,
        objective: Objective | None = None,
        routers: Routers = _FROM_SCRATCH,
    ) -> None:
        self._settings = settings
        self._layers = layers
        self._paths = paths
        self._objective = objective
        self._routers = routers
        self.baseline = Baseline() if routers.pretrained else None
        self._steady_from = objective.steady_from if isinstance(objective, Curriculum) else 0
        self._guessing = sys.float_info.max
        if objective and isinstance(objective, Likelihood):  # the loss of guessing
            self._guessing = math.log(objective.backbone.get_text_config().vocab_size)
        self._policy = PolicyWatch() if isinstance(objective, OnPolicy) else None
        self.alarms: list[Alarm] = []
        self._since: dict[tuple[Any, ...], tuple[int, int]] = {}  # the first and last bad step
        self._starved = torch.zeros(2, 0, 0)  # [2, M, E]: steps in a row, and the tokens due
        self.forget_losses()
        self.spike: str | None = None  # of the last step, whether or not its alarm is ignored

    def forget_losses(self) -> None:
        """Start the running mean anew, since other data or another length has another loss."""
        self._lowest = self._guessing  # it falls with the running mean
        self._loss = {"seen": 0.0, "mean": 0.0, "deviation": 0.0}

    def observe(self, step: int, result: StepResult, has_loss: bool = True) -> Iterator[Alarm]:
        """Take in a step, and yield the alarms that it raises or clears."""
        self.spike = self._find_spike(result) if has_loss else None
        if result.applied and result.routing:
            self._extend_baseline(result.routing, result.tokens)
        symptoms = self._symptoms(step, result, has_loss)
        found = {s[:3]: s for s in symptoms if s.kind not in self._settings.ignore}
        active = {(a.kind, a.layer, a.part): a for a in self.alarms if a.cleared_step is None}
        for key, symptom in found.items():
            first, last = self._since.get(key, (step, step))
            # One good step does not end a streak, so that a symptom cannot hide by flickering.
            if step - last > 2:
                first = step
            self._since[key] = first, step
            is_due = key not in active and step - first + 1 >= _PATIENCE[symptom.kind]
            if is_due and len(self.alarms) < _MOST_ALARMS:
                if symptom.kind == "dead_experts" and result.routing:
                    starved = self._starved[0, result.routing.layers.index(symptom.layer)]
                    first = step + 1 - int(starved.max())
                steps = {"first_step": first, "raised_step": step}
                advice = remedy(symptom.kind, self._routers)
                self.alarms.append(Alarm(**symptom._asdict(), **steps, remedy=advice))
                yield self.alarms[-1]
        for key, (_, last) in list(self._since.items()):
            if step - last >= _CLEARED_AFTER:
                del self._since[key]
                if key in active:
                    active[key].cleared_step = last + 1
                    yield active[key]

    @property
    def active(self) -> int:
        return sum(alarm.cleared_step is None for alarm in self.alarms)

    def metrics(self, result: StepResult) -> dict[str, float]:
        """Return the drift and the alarm count of the step that was just observed."""
        stats = result.routing
        drift = self.baseline.drift_metrics(stats) if self.baseline and stats else {}
        return drift | {"alarms/active": self.active}

    def state(self) -> dict[str, Any]:
        return {
            "alarms": [alarm.model_dump() for alarm in self.alarms],
            "since": list(self._since.items()),
            "starved": self._starved.tolist(),
            "loss": self._loss,
            "lowest": self._lowest,
            "baseline": self.baseline and self.baseline.state(),
            **({"policy": self._policy.first} if self._policy else {}),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.alarms = [Alarm(**alarm) for alarm in state["alarms"]]
        self._since = {tuple(key): tuple(steps) for key, steps in state["since"]}
        self._starved = torch.tensor(state["starved"])
        self._loss = dict(state["loss"])
        self._lowest = state["lowest"]
        self.restore_baseline(state["baseline"])
        if self._policy:
            self._policy = PolicyWatch(copy.deepcopy(state["policy"]))

    def restore_baseline(self, state: dict[str, Any] | None) -> None:
        """Take a saved baseline, or none: a new one would excuse any collapse so far."""
        self.baseline = Baseline(state) if state else None
        if self._routers.pretrained and not state:
            logger.info(
                "the checkpoint does not record how the routers began, so their alarms compare "
                "with even routing, and no drift is logged"
            )

    def _extend_baseline(self, stats: RoutingStats, tokens: int) -> None:
        """Add a step to the baseline, but not a layer that has collapsed since the first step."""
        if (baseline := self.baseline) and not baseline.is_complete:
            found = routing_symptoms(stats, self._layers, baseline) if baseline.steps else ()
            baseline.add(stats, tokens, without=[s.layer for s in found if s.kind == "collapse"])

    def _symptoms(self, step: int, result: StepResult, has_loss: bool) -> Iterator[Symptom]:
        if self.spike:
            yield Symptom("loss_spike", None, None, self.spike)
        if not result.applied:
            if not result.may_overflow:
                yield Symptom("not_finite", None, None, _where_not_finite(result))
            return
        if step >= self._steady_from + _SETTLING_STEPS and self._loss["seen"]:
            self._lowest = min(self._lowest, self._loss["mean"])
        if has_loss and result.loss > self._lowest + max(1, abs(self._lowest) / 2):
            finding = f"the loss is {result.loss:.3g}, where {self._lowest:.3g} was within reach"
            yield Symptom("diverged", None, None, finding)
        if self._policy:
            yield from self._policy.observe(result.figures)
        if result.tokens:  # a run that samples may have had nothing to learn from
            yield from gradient_symptoms(result, self._paths, step)
        if isinstance(self._objective, Symptoms):
            found = self._objective.symptoms(result.figures)
            yield from (Symptom(kind, None, None, finding) for kind, finding in found.items())
        if result.routing:
            yield from routing_symptoms(result.routing, self._layers, self.baseline)
            yield from self._dead_experts(result.routing)

    def _find_spike(self, result: StepResult) -> str | None:
        """Update the loss's running mean and deviation, and describe any spike."""
        if not math.isfinite(result.loss):
            return None
        seen = self._loss["seen"] + 1
        mean = self._loss["mean"]
        deviation = self._loss["deviation"]
        margin = max(self._settings.spike_size * deviation, _LEAST_SPIKE * abs(mean))
        is_spike = seen > _LOSS_MEMORY / 2 and result.loss > mean + margin
        gap = margin if is_spike else result.loss - mean
        rate = 1 / min(seen, _LOSS_MEMORY)
        self._loss = {
            "seen": seen,
            # The mean has a shorter memory, since it must keep up with a falling loss.
            "mean": mean + gap * max(rate, 0.1),
            "deviation": deviation + (abs(gap) * (seen > 1) - deviation) * rate,
        }
        return f"the loss rose to {result.loss:.3g} from about {mean:.3g}" if is_spike else None

    def _dead_experts(self, stats: RoutingStats) -> Iterator[Symptom]:
        due = torch.cat([even_share(pool).expand_as(pool.counts) for pool in pools_of(stats)], 1)
        due = due.float() * (torch.arange(due.shape[1]) < stats.experts[:, None])
        usual = self._usual_loads(stats)
        due = due * usual.clamp_max(1)
        starved = expert_loads(stats) < (_FADED * usual).clamp_max(_STARVED)
        before = self._starved if self._starved.numel() else torch.zeros(2, *due.shape)
        self._starved = (before + torch.stack([due > 0, due])) * starved
        dead = (self._starved[0] >= _DEAD_STEPS) & (self._starved[1] >= _DEAD_TOKENS)
        for place in dead.any(1).nonzero()[:, 0].tolist():
            who = numbered("expert", dead[place].nonzero()[:, 0].tolist())
            finding = f"{who} took under {_STARVED:.0%} of an even share of the tokens"
            yield Symptom("dead_experts", stats.layers[place], None, finding)

    def _usual_loads(self, stats: RoutingStats) -> Tensor:
        """Return the experts' loads [M, E] in the baseline, or else 1, which is even."""
        if self.baseline is None:
            return torch.ones(stats.counts.shape)
        pairs = zip(pools_of(stats), self.baseline.counts(), strict=True)
        starts = [pool._replace(counts=counts, groups={}) for pool, counts in pairs]
        loads = torch.cat(list(map(expert_loads, starts)), 1).float()
        return loads.where(loads.any(1, keepdim=True), 1)  # a layer that no token reached


def news_of(alarm: Alarm) -> str:
    """Return the line to print for an alarm that has just been raised or cleared."""
    if alarm.cleared_step is None:
        return f"WARNING: {alarm}"
    return f"over since step {alarm.cleared_step}: {alarm.title}"


def _where_not_finite(result: StepResult) -> str:
    if not math.isfinite(result.loss):
        return "the loss is not finite"
    places = [place for place, norm in result.block_norms.items() if not math.isfinite(norm)]
    if blocks := [block for block, _ in places if block is not None]:
        return f"the gradient is not finite, from layer {max(blocks)} down"
    return "a gradient is not finite"
