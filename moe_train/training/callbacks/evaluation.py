"""Measures the validation loss, remembers the best step, and stops a run that has stalled."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from moe_train.config.schema import Config
from moe_train.records import StepResult
from moe_train.training.callbacks.callback import Callback, Run

# Metric, label and format of each figure that follows the loss.
_FIGURES = (
    ("val/perplexity", "ppl", ".5g"),
    ("val/bits_per_byte", "bits/byte", ".3f"),
    ("val/bits_per_byte_raw", "raw", ".3f"),
    ("val/bits_per_byte_compressed", "compressed", ".3f"),
    ("val/baseline_bits_per_byte", "order-0", ".3f"),
    ("val/kl", "kl", ".4f"),
    ("val/lm_loss", "next-token loss", ".4f"),
    ("val/reward_margin", "margin", ".3f"),
    ("val/reward_accuracy", "accuracy", ".1%"),
    ("val/accuracy", "accuracy", ".2%"),
    ("val/copy_accuracy", "copying", ".2%"),
    ("val/baseline_loss", "baseline", ".4f"),
    ("val/routing_drift", "routing drift", ".1%"),
    ("val/path_cost", "cost", ".3f"),
    ("val/nll_hard", "hard", ".4f"),
    ("val/nll_baseline", "baseline", ".4f"),
    ("topology/jaccard", "jaccard", ".3f"),
)


def reason_to_stop(state: dict[str, Any], config: Config) -> str | None:
    """Given the callback's state."""
    patience = config.eval.patience
    if patience and state["stale"] >= patience:
        return f"no improvement in {patience} validation(s) (eval.patience)"
    return None


class Evaluation(Callback):
    best_step: int | None  # with the lowest validation loss
    _lowest: float
    _to_beat: float  # it differs from the lowest by gains smaller than `eval.min_delta`
    _stale: int
    _at_start: float | None  # a fine-tune's loss at step 0

    def __init__(self, validate: Callable[[], dict[str, float]], sources: list[str]) -> None:
        """`validate` logs its metrics, and gives none if there is no time for it."""
        self._validate, self._sources = validate, sources
        self.restore({"stale": 0})

    def on_start(self, run: Run) -> None:
        """It has no say in the best step or in stopping, which are about trained steps."""
        if run.config.is_fine_tune and run.step == 0 and self._at_start is None:
            metrics = self._validate()
            run.print("eval", f"loss {self._figures(metrics)}")
            self._at_start = metrics["val/loss"]

    def on_step(self, run: Run, result: StepResult) -> None:
        config = run.config
        if not (run.is_due(config.eval.every) or run.stopping) or not (metrics := self._validate()):
            return
        run.print("eval", f"loss {self._figures(metrics)}")
        loss = metrics["val/loss"]
        improved = loss < self._to_beat - config.eval.min_delta
        self._stale, self._to_beat = (0, loss) if improved else (self._stale + 1, self._to_beat)
        if loss < self._lowest:
            self._lowest, self.best_step = loss, run.step
        if (reason := reason_to_stop(self.state(), config)) and not run.stopping:
            run.stop(reason)

    def forget_best(self) -> None:
        """Losses from now on cannot be compared with those before."""
        self.restore({"stale": 0, "at_start": self._at_start})

    def state(self) -> dict[str, Any]:
        state = {"stale": self._stale, "at_start": self._at_start}
        if self.best_step is None:
            return state
        best = {"step": self.best_step, "loss": self._lowest, "to_beat": self._to_beat}
        return {**state, "best": best}

    def restore(self, state: dict[str, Any]) -> None:
        best = state.get("best", {"step": None, "loss": math.inf, "to_beat": math.inf})
        self.best_step, self._lowest, self._to_beat = best["step"], best["loss"], best["to_beat"]
        self._stale, self._at_start = state["stale"], state.get("at_start")

    def summary(self, run: Run) -> dict[str, str]:
        rows = (
            {} if self._at_start is None else {"at step 0": f"validation loss {self._at_start:.4f}"}
        )
        if "val/loss" in run.metrics:
            rows["validation loss"] = self._figures(run.metrics)
        return rows

    def _figures(self, latest: Mapping[str, float]) -> str:
        shown = (f"{label} {latest[key]:{spec}}" for key, label, spec in _FIGURES if key in latest)
        figures = "  ".join([f"{latest['val/loss']:.4f}", *shown])
        if len(self._sources) == 1:
            return figures
        each = ", ".join(f"{name} {latest[f'val/{name}/loss']:.4f}" for name in self._sources)
        return f"{figures}  ({each})"
