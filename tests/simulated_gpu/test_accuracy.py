"""`eval.reward` on the simulated GPU."""

from pathlib import Path

import pytest

from tests.support.cuda.ranks import on_gpus
from tests.support.cuda.runs import GROUPED
from tests.support.layouts import train_here
from tests.support.quizzes import answers_of, quiz_settings, scored_by


@pytest.mark.matrix
def test_sharded_ranks_in_bf16_give_the_answer_that_they_have_learnt(tuning):
    own = GROUPED, "train.precision=bf16", "eval={every: 0, reward_limit: 3}"
    overrides = *quiz_settings(Path.cwd(), tuning), scored_by("exact"), *own
    run, _ = on_gpus(2, train_here, "zero3", None, *overrides)
    answers = answers_of(run)
    assert [answer["reward"] for answer in answers[0]] == [0, 0, 0]
    assert {answer["completion"] for answer in answers[12]} <= {"ok", "no"}
