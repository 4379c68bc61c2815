"""Announces a stage, and tells those who compare a step with earlier ones."""

from collections.abc import Callable

from moe_train.training.callbacks.callback import Callback, Run


class Stages(Callback):
    def __init__(
        self, forget_training: Callable[[], None], forget_best: Callable[[], None]
    ) -> None:
        self._forget_training, self._forget_best = forget_training, forget_best

    def before_step(self, run: Run) -> None:
        for stage in run.config.stages:
            if stage.step == run.step:
                run.print("stage", str(stage))
                self._forget_training()
                length_before = run.config.at(run.step - 1).data.seq_len
                if stage.seq_len not in (None, length_before):  # validation has that length too
                    self._forget_best()
