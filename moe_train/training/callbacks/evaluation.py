"""Measures the validation loss."""

from functools import partial

from moe_train.objectives import OBJECTIVES
from moe_train.training.callbacks import Callback, StepEvent
from moe_train.training.validation import validation_metrics


class Evaluation(Callback):
    name = "evaluation"

    def after_step(self, event: StepEvent) -> None:
        session, config = self.session, self.session.config
        if not session.is_due(event.step, config.eval.every):
            return
        objective = OBJECTIVES[config.objective.name]
        metrics = validation_metrics(
            partial(session.observe, event.step, partial(objective.loss_sum, session.engine.model)),
            objective,
            session.corpus.val,
            config.data.seq_len,
            session.batching,
            session.engine.ranks,
        )
        session.log(event.step, metrics)
        session.console.line("eval", f"{event.step}  loss {self._figures()}")

    def summary(self) -> dict[str, str]:
        return {"validation loss": self._figures()}

    def _figures(self) -> str:
        latest, sources = self.session.latest, self.session.corpus.val
        figures = (
            f"{latest['val/loss']:.4f}  ppl {latest['val/perplexity']:.5g}  "
            f"bits/byte {latest['val/bits_per_byte']:.3f}"
        )
        if len(sources) == 1:
            return figures
        each = ", ".join(f"{name} {latest[f'val/{name}/loss']:.4f}" for name in sources)
        return f"{figures}  ({each})"
