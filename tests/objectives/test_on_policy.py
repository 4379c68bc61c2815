"""GRPO's losses and on-policy distillation, beside TRL's trainers on the same completions."""

import math
from collections import defaultdict

import datasets
import peft
import pytest
import torch
import transformers
import trl

import moe_train
from moe_train.loading.opening import open_run
from moe_train.training.on_policy.rollouts import Rollout
from tests.support.families import saved, stock
from tests.support.prompts import (
    PLAIN_SGD,
    grpo_settings,
    low_ids,
    mixed_signal,
    named,
    prompts,
    sampling_settings,
    terse,
)
from tests.support.runs import series

STEPS = 6
LR = 0.05
# TRL's routers choose anew in every update.
AS_TRL = (
    *PLAIN_SGD,
    "objective.replay=false",
    "balance={load: 0, z: 0}",
    f"train={{steps: {STEPS}, micro_batch_size: 1}}",
    "checkpoint={every: 1, keep: 9}",
    "recovery.max_rollbacks=1",  # which saves step 0
)


@pytest.fixture
def written(monkeypatch):
    """The completions that a run samples, in order, by their prompt's tokens."""
    completions = defaultdict(list)
    original = Rollout.of

    def noting(prompt, completion):
        completions[*prompt].append(completion.ids)
        return original(prompt, completion)

    monkeypatch.setattr(Rollout, "of", noting)
    return completions


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, *_, model, **__):
        trained = ((name, x) for name, x in model.named_parameters() if x.requires_grad)
        self.steps.append({name: x.grad.clone() for name, x in trained})


def by_trl(trainer_class, config_class, written, sequences, settings, **options):
    """Return a trainer that takes those completions in place of its own."""

    class Given(trainer_class):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            completions = [written[*ids].pop(0) for ids in prompt_ids]
            return (completions, None, None) if trainer_class is trl.GRPOTrainer else completions

    tokenizer = transformers.AutoTokenizer.from_pretrained(terse())
    tokenizer.pad_token = tokenizer.eos_token
    arguments = config_class(
        "trl",
        optim="sgd",
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        max_steps=STEPS,
        max_completion_length=6,
        per_device_train_batch_size=sequences,
        logging_steps=1,
        gradient_checkpointing=False,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        **settings,
    )
    data = datasets.Dataset.from_list(prompts(4))
    return Given(
        stock(terse()), args=arguments, train_dataset=data, processing_class=tokenizer, **options
    )


def assert_same_steps(run, trainer, **names):
    """Compare the losses, the metrics that `names` pairs, and each step's gradients."""
    gradients = Gradients()
    trainer.add_callback(gradients)
    trainer.train()
    for ours, theirs in ({"train/loss": "loss"} | names).items():
        expected = [float(line[theirs]) for line in trainer.state.log_history[:STEPS]]
        assert list(series(run, ours).values()) == pytest.approx(expected, abs=1e-5), ours
    saves = [open_run(run / f"checkpoints/step-{step:06d}") for step in range(STEPS + 1)]
    largest = [max(x.abs().max() for x in step.values()) for step in gradients.steps]
    assert sum(size > 5e-3 for size in largest) >= STEPS - 2  # a later update may be all clipped
    for before, after, expected in zip(saves, saves[1:], gradients.steps, strict=False):
        for name, gradient in expected.items():
            name = name.removeprefix("base_model.model.")
            found = (before.read(name).double() - after.read(name)) / LR
            torch.testing.assert_close(found.float(), gradient, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("loss: dapo, clip: 0.05, clip_high: 0.1", {"epsilon": 0.05, "epsilon_high": 0.1}),
        ("loss: grpo, kl: 0.5", {"loss_type": "grpo", "beta": 0.5}),
        (
            "loss: dr_grpo, scale_rewards: false, temperature: 0.7, clip: 0.01",
            {"loss_type": "dr_grpo", "scale_rewards": "none", "temperature": 0.7, "epsilon": 0.01},
        ),
        (
            "loss: gspo, clip: 0.1, kl: 0.1",
            {
                "loss_type": "grpo",
                "importance_sampling_level": "sequence",
                "epsilon": 0.1,
                "beta": 0.1,
            },
        ),
        ("loss: cispo, clip_high: 1.1", {"loss_type": "cispo", "epsilon_high": 1.1}),
    ],
    ids=lambda case: case.split(",")[0][6:] if isinstance(case, str) else "",
)
def test_each_loss_takes_trls_steps_with_three_updates_on_a_batch(ours, theirs, written):
    rewards = f"reward: [{named(mixed_signal)}], updates: 3"
    run = moe_train.train(None, *grpo_settings(rows=4), *AS_TRL, f"objective={{{rewards}, {ours}}}")
    assert max(series(run.dir, "rl/clipped").values()) > 0
    assert min(series(run.dir, "rl/no_signal").values()) >= 0.5
    settings = {"num_generations": 3, "num_iterations": 3, "router_aux_loss_coef": 0, **theirs}
    trainer = by_trl(
        trl.GRPOTrainer, trl.GRPOConfig, written, 12, settings, reward_funcs=mixed_signal
    )
    assert_same_steps(run.dir, trainer, **({"rl/kl": "kl"} if "beta" in theirs else {}))


def test_lora_with_weighted_rewards_and_a_kl_to_its_start_takes_trls_steps(written):
    rewards = f"reward: [{named(mixed_signal)}, {named(low_ids)}], reward_weights: [1, -0.3]"
    own = f"objective={{{rewards}, updates: 2, kl: 1}}", "train.lora={rank: 2, targets: [q_proj]}"
    run = moe_train.train(None, *grpo_settings(rows=4), *AS_TRL, *own).dir
    settings = {"num_generations": 3, "num_iterations": 2, "router_aux_loss_coef": 0, "beta": 1}
    trainer = by_trl(
        *(trl.GRPOTrainer, trl.GRPOConfig, written, 12, settings | {"reward_weights": [1, -0.3]}),
        reward_funcs=[mixed_signal, low_ids],
        peft_config=peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj"]),
    )
    start = open_run(run / "checkpoints/step-000000")
    for name, parameter in trainer.model.named_parameters():
        if "lora_A" in name:
            parameter.data.copy_(start.read(name.removeprefix("base_model.model.")))
    assert_same_steps(run, trainer, **{"rl/kl": "kl"})
    first = trainer.state.log_history[0]
    for ours, theirs in {
        "train/reward": "reward",
        "rl/reward/low_ids": "rewards/low_ids/mean",
        "rl/length": "completions/mean_length",
    }.items():
        assert series(run, ours)[1] == pytest.approx(float(first[theirs]), abs=1e-5)


@pytest.mark.parametrize(("divergence", "beta"), [("null", 1.0), ("forward", 0.0)])
def test_on_policy_distillation_takes_trls_steps(divergence, beta, written):
    teacher = saved("olmoe")
    own = f"objective={{name: distill, teacher: {teacher}, on_policy: true, temperature: 1.5}}"
    settings = *sampling_settings(rows=4), *AS_TRL, own, f"objective.divergence={divergence}"
    run = moe_train.train(None, *settings).dir
    trainer = by_trl(
        *(trl.DistillationTrainer, trl.DistillationConfig, written, 4),
        {"beta": beta, "temperature": 1.5},
        teacher_model=stock(teacher),
    )
    assert_same_steps(run, trainer)
    assert max(series(run, "rl/mismatch_kl").values()) < 1e-8
    validated = series(run, "val/loss")[STEPS]
    assert moe_train.evaluate(run)["val/loss"] == pytest.approx(validated, rel=1e-5)


def test_a_student_may_draw_padding_that_its_teacher_lacks(written):
    student = stock(terse())
    student.resize_token_embeddings(400, mean_resizing=False)
    student.save_pretrained("padded")
    transformers.AutoTokenizer.from_pretrained(terse()).save_pretrained("padded")
    own = f"objective={{name: distill, teacher: {saved('olmoe')}, on_policy: true}}"
    run = moe_train.train(None, *sampling_settings(model="padded"), own, "train.steps=1")
    assert max(max(ids[:-1], default=0) for each in written.values() for ids in each) >= 260
    assert 0 < run.metrics["grad/total"] < math.inf
