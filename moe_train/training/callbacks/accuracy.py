"""Has the model answer validation rows, and scores the answers with `eval.reward`."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.sampling.draws import LogitsNotFinite
from moe_train.sampling.rewards.quiz import Quiz, Reply
from moe_train.tracking.answers import write_answers
from moe_train.training.callbacks.callback import Callback, Run
from moe_train.training.eval_passes import EvalPasses


class Accuracy(Callback):
    """The trainer calls `measure` at each validation, and `raise_failure` once it has saved.

    Each rank answers a share of the rows. The first scores them all in one call, so the reward sees
    the same on any number of ranks.
    """

    def __init__(self, passes: EvalPasses, quiz: Quiz | None, is_loss: bool) -> None:
        """With `is_loss`, the run learns from a reward, and its `val/loss` is minus this one."""
        self._passes = passes
        self._quiz = quiz
        self._is_loss = is_loss
        self._is_scored = False  # whether the last validation had a reward
        self._at_start: str | None = None  # the reward at step 0, as the summary shows it
        self._failure: UserError | None = None

    @property
    def is_due_at_start(self) -> bool:
        """Whether the run is new, or resumes after its reward was added or has failed."""
        return self._quiz is not None and not self._is_scored

    @property
    def owes_loss(self) -> bool:
        """Whether the missing reward is also the loss, which the best step and patience follow."""
        return self._is_loss and self.is_due_at_start

    def measure(self, run: Run) -> dict[str, float]:
        """Return the reward's metrics. If it fails, return none and make this step the last."""
        self._is_scored = False
        if self._quiz is None:
            return {}
        ranks = self._passes.engine.ranks
        try:
            shares = ranks.on_each(partial(self._own_replies, self._quiz))
            metrics = ranks.on_first(partial(self._score, self._quiz, [*chain(*shares)], run))
        except UserError as error:
            if isinstance(error, LogitsNotFinite) and self._is_loss and run.step > 0:
                run.print("reward", f"WARNING: {error}")
                return {"val/loss": math.nan}  # as in any run that has diverged
            self._failure = error
            run.stop("eval.reward failed")
            return {}
        self._is_scored = True
        if run.step == 0:
            self._at_start = _describe(metrics)
        return metrics | ({"val/loss": 0 - metrics["val/reward"]} if self._is_loss else {})

    def raise_failure(self, run: Run) -> None:
        """Raise the error of a reward that has failed."""
        if self._failure is None:
            return
        if run.step == 0:
            raise self._failure
        remedy = "the same command resumes"
        if run.step == run.steps:
            flag = f" --reward {run.config.eval.reward}" if run.config.eval.reward else ""
            remedy = f"`moe-train eval {run.dir}{flag}` scores it"
        raise UserError(
            f"{self._failure}. Step {run.step} is saved, and once that is mended {remedy}"
        ) from self._failure

    def postpone(self) -> None:
        """Leave this validation without a reward. A resume from its step makes up for that."""
        self._is_scored = False

    def forget_results(self) -> None:
        """Forget what was measured, since the run goes on with other rows or another reward."""
        self._is_scored = False
        self._at_start = None

    def state(self) -> dict[str, Any]:
        return {"is_scored": self._is_scored, "at_start": self._at_start}

    def restore(self, state: dict[str, Any]) -> None:
        self._is_scored = state["is_scored"]
        self._at_start = state["at_start"]

    def summary(self, run: Run) -> dict[str, str]:
        if not (self._quiz and self._is_scored):
            return {}
        before = {"reward at step 0": self._at_start} if self._at_start else {}
        return before | {"reward": _describe(run.metrics)}

    def _own_replies(self, quiz: Quiz) -> list[Reply]:
        engine = self._passes.engine
        share = slice(engine.ranks.rank, None, engine.ranks.size)
        with self._passes.evaluating():
            return list(quiz.replies(engine.model, engine.ranks.device, share, engine.lockstep))

    def _score(self, quiz: Quiz, replies: list[Reply], run: Run) -> dict[str, float]:
        """Score, save and print the replies of all ranks."""
        answers, metrics, failure = quiz.score(replies, run.step, run.steps)
        write_answers(RunFolder(run.dir).answer_file(run.step), answers)
        if failure:
            raise failure
        run.print("reward", _describe(metrics))
        for caveat in quiz.caveats(answers, "eval.reward_max_new_tokens"):
            run.print("reward", f"WARNING: {caveat}")
        return metrics


def _describe(metrics: Mapping[str, float]) -> str:
    description = f"{metrics['val/reward']:.4f} on {metrics['val/answers']:,.0f} rows"
    if share := metrics["val/answers_cut_off"]:
        description += f", {share:.1%} cut off"
    return description
