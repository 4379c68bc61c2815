"""What is wrong with a step of a run that learns from its own samples."""

from collections.abc import Iterator, Mapping
from statistics import fmean

from moe_train.diagnostics.symptoms import Symptom

_FIRST_STEPS = 5  # whose mean the later ones are compared with
_ENTROPY_LEFT = 0.1  # of that at the start
_MISMATCH_GROWTH = 5
_LEAST_MISMATCH = 0.01  # nats a token. Rounding in 16 bits gives about a tenth of it


class PolicyWatch:
    """Compares a step's `rl/` metrics with those of the run's first steps."""

    def __init__(self, first: dict[str, list[float]] | None = None) -> None:
        self.first = first or {"rl/entropy": [], "rl/mismatch_kl": []}

    def observe(self, metrics: Mapping[str, float]) -> Iterator[Symptom]:
        for name, values in self.first.items():
            if name in metrics and len(values) < _FIRST_STEPS:
                values.append(metrics[name])
        for kind, finding in self._findings(metrics):
            yield Symptom(kind, None, None, finding)

    def _findings(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        entropy = metrics["rl/entropy"]
        entropy_at_first = fmean(self.first["rl/entropy"])
        if entropy < _ENTROPY_LEFT * entropy_at_first:
            fall = f"from {entropy_at_first:.3g} to {entropy:.3g} nats a token"
            yield "entropy_collapse", f"the samples' entropy has fallen {fall}"
        if mismatch := metrics.get("rl/mismatch_kl"):
            mismatch_at_first = fmean(self.first["rl/mismatch_kl"])
            if mismatch > max(_LEAST_MISMATCH, _MISMATCH_GROWTH * mismatch_at_first):
                rise = f"from {mismatch_at_first:.2g} to {mismatch:.2g}"
                yield "mismatch", f"the KL between the sampler and the trainer has grown {rise}"
        if metrics.get("rl/no_signal") == 1:
            reward = metrics.get("train/reward")
            mean = "none is given" if reward is None else f"the step's mean is {reward:.3g}"
            yield "no_signal", f"all samples of a prompt get the same reward, and {mean}"
