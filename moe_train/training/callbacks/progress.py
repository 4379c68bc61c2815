"""Logs the training metrics."""

from typing import Any

from moe_train.diagnostics.metrics import expert_loads, step_metrics
from moe_train.diagnostics.percentiles import Percentiles
from moe_train.tracking.loads import append_loads
from moe_train.training.callbacks import Callback, StepEvent
from moe_train.training.precision import DTYPES
from moe_train.training.session import Session
from moe_train_kernels.machine import peak_flops


class Progress(Callback):
    name = "progress"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._tokens, self._seconds, self._skipped = 0, 0.0, 0
        self._at_last_log = 0, 0.0
        self._norms = Percentiles()
        config, ranks = session.config, session.engine.ranks
        given, dtype = config.log.peak_tflops, DTYPES[config.train.precision]
        peaks = ranks.on_each(lambda: given * 1e12 if given else peak_flops(ranks.device, dtype))
        self._peak_flops = sum(peaks)

    def after_step(self, event: StepEvent) -> None:
        step, result, seconds = event
        session = self.session
        self._tokens += result.tokens
        self._seconds += seconds
        if result.applied:
            self._norms.add(result.grad_norms["total"])
        else:
            self._skipped += 1
        session.console.advance(step)
        if session.is_logged(step):
            tokens_then, seconds_then = self._at_last_log
            self._at_last_log = self._tokens, self._seconds
            speed = (self._tokens - tokens_then) / (self._seconds - seconds_then)
            metrics = step_metrics(result) | {
                "train/tokens": self._tokens,
                "train/tokens_per_sec": speed,
                "train/mfu": speed * session.flops_per_token / self._peak_flops,
                "train/skipped_steps": self._skipped,
            }
            if not session.objective.has_perplexity:
                del metrics["train/perplexity"]
            session.log(step, metrics)
            session.console.step(step, metrics)
            if (stats := result.routing) and session.engine.ranks.is_first:
                groups = {name: group.counts.shape[1] for name, group in stats.groups.items()}
                append_loads(
                    session.folder.loads,
                    step,
                    list(stats.layers),
                    groups,
                    expert_loads(stats).numpy(),
                )

    def state(self) -> dict[str, Any]:
        return {
            "tokens": self._tokens,
            "seconds": self._seconds,
            "skipped": self._skipped,
            "grad_norms": self._norms.buckets(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._tokens, self._seconds = self._at_last_log = state["tokens"], state["seconds"]
        self._skipped, self._norms = state["skipped"], Percentiles(state["grad_norms"])

    def summary(self) -> dict[str, str]:
        latest = self.session.latest
        percentiles = {"median": 50, "p90": 90, "p99": 99, "max": 100}
        rows = {
            "trained": (
                f"{self._tokens:,} tokens in {self._seconds:,.0f} s "
                f"({self._tokens / self._seconds:,.0f} tok/s), {self._skipped} step(s) skipped"
            ),
            "gradient norm": "  ".join(
                f"{label} {self._norms.at(percent):.3g}" for label, percent in percentiles.items()
            ),
        }
        if "train/loss" in latest:  # not if the run stopped early, before its first log
            rows["train loss"] = f"{latest['train/loss']:.4f}"
        if "moe/entropy" in latest:
            rows["routing"] = (
                f"entropy {latest['moe/entropy']:.2f}, busiest expert "
                f"{latest['moe/max_load']:.2f}x its even share, "
                f"{latest['moe/dead_experts']} expert(s) idle in the last step"
            )
        return rows
