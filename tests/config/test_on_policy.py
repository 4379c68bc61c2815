"""The settings of a run that learns from its own samples."""

import pytest

import moe_train
from moe_train.analysis.report.measure import shared_measure
from moe_train.errors import UserError

GRPO = "model.pretrained=some/model", "objective={name: grpo, reward: exact}"
DISTILL = GRPO[0], "objective={name: distill, teacher: other/model, on_policy: true}"


@pytest.mark.parametrize(
    ("settings", "bounds"),
    [
        ("loss: dapo", (0.8, 1.2)),
        ("clip: 0.1", (0.9, 1.1)),
        ("clip_high: 0.28", (0.8, 1.28)),
        ("loss: gspo", (0.9997, 1.0004)),
        ("loss: gspo, clip: 0.1", (0.9, 1.1)),
        ("loss: cispo", (0, 5)),
    ],
)
def test_each_loss_clips_ratios_of_its_own_size(settings, bounds):
    config = moe_train.load_config(None, *GRPO, f"objective={{updates: 2, {settings}}}")
    assert config.objective.ratio_bounds == pytest.approx(bounds)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("objective.reward=[]", "needs objective.reward"),
        ("objective.reward=[exact, exact]", "names a reward twice"),
        ("objective.reward=exct", "exact"),
        ("objective.reward_weights=[1, 2]", r"one weight for each of 1 reward"),
        ("objective.samples=1", "at least 2"),
        ("objective={loss: cispo, updates: 2, clip_high: 0.28}", "the largest ratio itself"),
        ("objective.clip=0.1", "every ratio is 1"),
        ("model.pretrained=null", "needs a trained model"),
        ("train.tokens=1000", "cannot count train.tokens"),
        ("train.compile=true", "train.compile must be off"),
        ("train.sequence_parallel=2", "whole sequences"),
    ],
)
def test_what_cannot_work_is_refused(setting, cause):
    with pytest.raises(UserError, match=cause):
        moe_train.load_config(None, *GRPO, setting)


def test_a_student_does_not_learn_its_own_samples_as_text():
    with pytest.raises(UserError, match=r"leave objective\.lm_share out"):
        moe_train.load_config(None, *DISTILL, "objective.lm_share=0.5")


@pytest.mark.parametrize(
    ("job", "difference", "metric"),
    [
        (GRPO, "optim.lr=1e-5", "val/reward"),
        (GRPO, "objective.loss=gspo", "val/reward"),
        (GRPO, "objective.reward=number", None),
        (GRPO, "eval.reward=number", None),
        (GRPO, "objective.max_new_tokens=9", None),
        ((*GRPO, "eval.reward=json"), "objective.reward=number", "val/reward"),
        (DISTILL, "optim.lr=1e-5", "val/loss"),
        (DISTILL, "objective.divergence=forward", None),
        ((*DISTILL, "eval.reward=exact"), "objective.divergence=forward", "val/reward"),
    ],
)
def test_runs_are_ranked_only_by_what_means_the_same_in_all(job, difference, metric):
    configs = [moe_train.load_config(None, *job, *own) for own in ((), (difference,))]
    measure = shared_measure(configs)
    assert (measure and measure.metric) == metric
