"""Runs the lm-eval tasks."""

from moe_train.models.readout import body_of
from moe_train.training.callbacks import Callback, StepEvent


class Benchmarks(Callback):
    name = "benchmarks"

    def after_step(self, event: StepEvent) -> None:
        session, settings = self.session, self.session.config.eval
        if session.tasks is None or not session.is_due(event.step, settings.tasks_every):
            return
        engine, rows = session.engine, session.batching.micro_batch_size
        with (
            engine.evaluating(),
            session.autocast_for(event.step),
            body_of(engine.model).register_forward_pre_hook(lambda *_: session.watchdog.beat()),
        ):
            metrics = session.tasks.run(
                engine.model, session.corpus.tokenizer, engine.ranks.device, rows
            )
        session.log(event.step, metrics)
        session.console.line("tasks", f"{event.step}  {self.summary().get('tasks', '')}")

    def summary(self) -> dict[str, str]:
        latest = self.session.latest.items()
        figures = [f"{name[6:]} {value:.4g}" for name, value in latest if name.startswith("tasks/")]
        return {"tasks": "  ".join(figures)} if figures else {}
