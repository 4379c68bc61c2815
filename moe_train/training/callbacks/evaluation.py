"""Measures the validation loss, remembers the best step, and stops a run that has stalled."""

import math
from functools import cached_property, partial
from typing import Any

from moe_train.config.schema import Config
from moe_train.training.callbacks import Callback, StepEvent
from moe_train.training.validation import validation_metrics

# Metric, label and format of each figure that follows the loss.
_FIGURES = (
    ("val/perplexity", "ppl", ".5g"),
    ("val/bits_per_byte", "bits/byte", ".3f"),
    ("val/bits_per_byte_raw", "raw", ".3f"),
    ("val/bits_per_byte_compressed", "compressed", ".3f"),
    ("val/baseline_bits_per_byte", "order-0", ".3f"),
    ("val/accuracy", "accuracy", ".2%"),
    ("val/copy_accuracy", "copying", ".2%"),
    ("val/baseline_loss", "baseline", ".4f"),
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
    name = "evaluation"
    _lowest = _to_beat = math.inf  # they differ by gains smaller than `eval.min_delta`
    _stale = 0

    def after_step(self, event: StepEvent) -> None:
        session, config = self.session, self.session.config
        if not session.is_due(event.step, config.eval.every):
            return
        metrics = validation_metrics(
            partial(session.observe, event.step),
            session.engine.model,
            session.objective,
            session.corpus.val,
            session.batching,
            session.engine.ranks,
        )
        session.log(event.step, metrics | self._baselines)
        session.console.line("eval", f"{event.step}  loss {self._figures()}")
        loss = metrics["val/loss"]
        improved = loss < self._to_beat - config.eval.min_delta
        self._stale, self._to_beat = (0, loss) if improved else (self._stale + 1, self._to_beat)
        if loss < self._lowest:
            self._lowest, session.best_step = loss, event.step
        if reason := reason_to_stop(self.state(), config):
            session.stop_reason = reason

    @cached_property
    def _baselines(self) -> dict[str, float]:
        corpus = self.session.corpus
        return self.session.objective.baselines(corpus.train.values(), corpus.val.values())

    def state(self) -> dict[str, Any]:
        if self.session.best_step is None:
            return {"stale": self._stale}
        best = {"step": self.session.best_step, "loss": self._lowest, "to_beat": self._to_beat}
        return {"stale": self._stale, "best": best}

    def restore(self, state: dict[str, Any]) -> None:
        self._stale = state["stale"]
        if best := state.get("best"):
            self.session.best_step = best["step"]
            self._lowest, self._to_beat = best["loss"], best["to_beat"]

    def summary(self) -> dict[str, str]:
        return {"validation loss": self._figures()}

    def _figures(self) -> str:
        latest, sources = self.session.latest, self.session.corpus.val
        shown = (f"{label} {latest[key]:{spec}}" for key, label, spec in _FIGURES if key in latest)
        figures = "  ".join([f"{latest['val/loss']:.4f}", *shown])
        if len(sources) == 1:
            return figures
        each = ", ".join(f"{name} {latest[f'val/{name}/loss']:.4f}" for name in sources)
        return f"{figures}  ({each})"
