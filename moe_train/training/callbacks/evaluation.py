"""Measures the validation loss, remembers the best step, and stops a run that has stalled."""

import math
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

from moe_train.config.batching import Batching
from moe_train.config.schema import Config
from moe_train.data.corpus import Corpus
from moe_train.data.store import Store
from moe_train.objectives.objective import Objective
from moe_train.sampling.draws import LogitsNotFinite
from moe_train.training.callbacks.callback import Callback, Run
from moe_train.training.callbacks.drift import RoutingDrift
from moe_train.training.eval_passes import EvalPasses
from moe_train.training.on_policy.validation import written_stores
from moe_train.training.validation import baseline_metrics, validation_metrics

# The name, label and format of each metric that follows the loss on an `[eval]` line.
_SHOWN_METRICS = (
    ("val/perplexity", "ppl", ".5g"),
    ("val/bits_per_byte", "bits/byte", ".3f"),
    ("val/bits_per_byte_raw", "raw", ".3f"),
    ("val/bits_per_byte_compressed", "compressed", ".3f"),
    ("val/baseline_bits_per_byte", "order-0", ".3f"),
    ("val/mtp_loss", "MTP loss", ".4f"),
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


class _Best(NamedTuple):
    step: int | None = None  # with the lowest validation loss
    loss: float = math.inf
    to_beat: float = math.inf  # it lags the lowest loss by gains smaller than `eval.min_delta`


class Evaluation(Callback):
    """Validation, and its history. The trainer calls `measure` and `record` when one is due."""

    def __init__(
        self, passes: EvalPasses, objective: Objective, corpus: Corpus, drift: RoutingDrift
    ) -> None:
        self._passes = passes
        self._objective = objective
        self._corpus = corpus
        self._drift = drift
        self._has_own_loss = not objective.config.objective.reward  # or it is minus the reward
        self._best = _Best()
        self._stale = 0  # validations in a row that brought no improvement
        self._loss_at_start: float | None = None  # a fine-tune's, at step 0

    @property
    def best_step(self) -> int | None:
        return self._best.step

    def is_due_at_start(self, run: Run) -> bool:
        """Return whether this is a fine-tune whose starting loss is not known yet."""
        return run.config.is_fine_tune and run.step == 0 and self._loss_at_start is None

    def is_due(self, run: Run, is_hurried: bool) -> bool:
        """Return whether to validate now. A run that stops does so too, unless it is hurried."""
        return run.is_due(run.config.eval.every) or (run.stopping and not is_hurried)

    def measure(self, step: int, batching: Batching) -> dict[str, float]:
        """Return the validation metrics, or none if a reward is to give the loss."""
        if not self._has_own_loss:
            return {}
        try:
            stores = self._stores()
        except LogitsNotFinite:
            return {"val/loss": math.nan}  # as in any run that has diverged
        engine = self._passes.engine
        metrics = validation_metrics(
            self._passes.observe,
            engine.model,
            self._objective,
            stores,
            batching,
            engine.ranks,
            of_routing=partial(self._drift.measure, step),
            own_part=engine.own_part,
        )
        return metrics | self._baselines

    def record(self, run: Run, metrics: Mapping[str, float]) -> None:
        """Print a validation's results, note if they are the best, and stop a stalled run."""
        if self._has_own_loss:
            run.print("eval", f"loss {self._describe(metrics)}")
        loss = metrics["val/loss"]
        if run.step == 0:  # the best step and the patience are about trained steps
            self._loss_at_start = loss
            return
        if loss < self._best.to_beat - run.config.eval.min_delta:
            self._best = self._best._replace(to_beat=loss)
            self._stale = 0
        else:
            self._stale += 1
        if loss < self._best.loss:
            self._best = self._best._replace(step=run.step, loss=loss)
        reason = reason_to_stop(self.state(), run.config)
        if reason and not run.stopping:
            run.stop(reason)

    def before_step(self, run: Run) -> None:
        """Forget the best step when a stage changes the sequence length, and with it the loss."""
        for stage in run.config.stages:
            if stage.step == run.step:
                length_before = run.config.at(run.step - 1).data.seq_len
                if stage.seq_len not in (None, length_before):
                    self._forget_best()

    def forget_results(self) -> None:
        """Forget all that was measured, since the run goes on with another validation."""
        self._forget_best()
        self._loss_at_start = None
        self._drift.forget_start()

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"stale": self._stale, "at_start": self._loss_at_start}
        if self._best.step is not None:  # JSON has no infinity
            state["best"] = self._best._asdict()
        return state

    def restore(self, state: dict[str, Any]) -> None:
        self._best = _Best(**state.get("best", {}))
        self._stale = state["stale"]
        self._loss_at_start = state["at_start"]

    def summary(self, run: Run) -> dict[str, str]:
        if not self._has_own_loss:
            return {}
        rows = {}
        if self._loss_at_start is not None:
            rows["at step 0"] = f"validation loss {self._loss_at_start:.4f}"
        if "val/loss" in run.metrics:
            rows["validation loss"] = self._describe(run.metrics)
        return rows

    def _stores(self) -> Mapping[str, Store]:
        config = self._objective.config
        corpus = self._corpus
        engine = self._passes.engine
        if not config.objective.samples_batches:
            return corpus.val
        with self._passes.evaluating():
            return written_stores(
                engine.model, corpus.tokenizer, corpus.val, config, engine.ranks, engine.lockstep
            )

    @cached_property
    def _baselines(self) -> dict[str, float]:
        corpus = self._corpus
        return baseline_metrics(self._objective, corpus.train.values(), corpus.val.values())

    def _forget_best(self) -> None:
        self._best = _Best()
        self._stale = 0

    def _describe(self, metrics: Mapping[str, float]) -> str:
        """Return the loss, the other metrics, and each source's loss if there are several."""
        parts = [f"{metrics['val/loss']:.4f}"]
        for name, label, spec in _SHOWN_METRICS:
            if name in metrics:
                parts.append(f"{label} {metrics[name]:{spec}}")
        if all(f"val/{name}/loss" in metrics for name in self._corpus.val):
            losses = (f"{name} {metrics[f'val/{name}/loss']:.4f}" for name in self._corpus.val)
            parts.append(f"({', '.join(losses)})")
        return "  ".join(parts)


def reason_to_stop(state: Mapping[str, Any], config: Config) -> str | None:
    """Return why a run whose `Evaluation` has this state is to stop, or None if it may go on."""
    patience = config.eval.patience
    if patience and state["stale"] >= patience:
        return f"no improvement in {patience} validation(s) (eval.patience)"
    return None
