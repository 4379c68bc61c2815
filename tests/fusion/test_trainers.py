"""Runs of Trainer and of TRL's trainers, with and without `fuse`, in fp32."""

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import moe_train
from moe_train.data.tokenizer import named_tokenizer
from tests.support.families import saved, stock
from tests.support.fusion import ON_OUR_OPS, adapted, kernels_run, lora_config
from tests.support.layouts import sampled
from tests.support.models import assert_close, ragged_batch, weights_of
from tests.support.ranks import run_ranks

BATCH = ragged_batch()
ROWS = [{name: tensor[n] for name, tensor in BATCH.items()} for n in range(8)]
TEXTS = [{"input_ids": row["input_ids"][row["attention_mask"].bool()].tolist()} for row in ROWS]
SETTINGS = {
    "output_dir": "out",
    "max_steps": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "optim": "sgd",
    "learning_rate": 0.1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
}


def granite(fused):
    model = stock(saved("granitemoe"))
    return moe_train.fuse(model) if fused else model


def tokenizer():
    tokenizer = named_tokenizer("bytes")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def outcome(trainer, **options):
    """The logged metrics but for those of speed, and the weights."""
    trainer.train(**options)
    logs = [
        {name: float(x) for name, x in line.items() if "runtime" not in name and "sec" not in name}
        for line in trainer.state.log_history
    ]
    return logs, weights_of(trainer.model)


def by_trainer(model, *callbacks, **settings):
    arguments = TrainingArguments(**SETTINGS | settings)
    return Trainer(model, arguments, train_dataset=ROWS, callbacks=list(callbacks))


def by_sft(model, has_lora=True, **settings):
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(**SETTINGS | settings),
        train_dataset=Dataset.from_list(TEXTS),
        eval_dataset=Dataset.from_list(TEXTS),
        processing_class=tokenizer(),
        peft_config=lora_config(model) if has_lora else None,
    )


def test_trainer_takes_the_same_steps_and_resumes_from_a_checkpoint():
    def trainer(fused, **settings):
        model = granite(fused)
        model.config.output_router_logits = True
        return by_trainer(adapted(model), label_names=["labels"], **settings)

    expected = outcome(trainer(False))
    with kernels_run() as names:
        assert_close(outcome(trainer(True, save_strategy="steps", save_steps=1)), expected, 1e-4)
    assert {"cross_entropy", "experts_backward"} <= names
    for fused in True, False:
        _, weights = outcome(trainer(fused), resume_from_checkpoint="out/checkpoint-1")
        assert_close(weights, expected[1], 1e-4)


def test_the_routing_callback_counts_the_same():
    callbacks = moe_train.RoutingCallback(), moe_train.RoutingCallback()
    for fused, callback in zip((True, False), callbacks, strict=True):
        by_trainer(adapted(granite(fused)), callback, label_names=["labels"]).train()
    assert torch.equal(*(callback.result.routing.counts for callback in callbacks))


@pytest.mark.parametrize(
    "settings",
    [
        {"padding_free": True, "max_length": None, "eval_strategy": "steps", "eval_steps": 2},
        {"packing": True, "max_length": 16, "has_lora": False},
        {"loss_type": "dft", "gradient_checkpointing": False, "pad_to_multiple_of": 4},
    ],
    ids=["padding-free", "packed, in full", "padded"],
)
def test_sft_logs_the_same_loss_entropy_and_accuracy(settings):
    settings = {"pad_to_multiple_of": None, "router_aux_loss_coef": 0.1} | settings
    with kernels_run() as names:
        fused = outcome(by_sft(granite(True), **settings))
    assert names >= ON_OUR_OPS - {"attention", "attention_backward"} | {"log_probs"}
    assert "attention" in names or "loss_type" in settings
    with kernels_run() as names:
        plain = outcome(by_sft(granite(False), **settings))
    assert not names
    assert {"entropy", "mean_token_accuracy", "aux_loss"} <= fused[0][0].keys()
    assert_close(fused, plain, 1e-4)


def test_a_trainers_model_can_be_fused_once_it_is_built(caplog):
    trainer = by_sft(granite(False), pad_to_multiple_of=None)
    moe_train.fuse(trainer.model)
    with kernels_run() as names:
        fused = outcome(trainer)
    assert {"experts_backward", "log_probs"} <= names
    assert "fuse leaves" not in caplog.text
    assert_close(fused, outcome(by_sft(granite(False), pad_to_multiple_of=None)), 1e-4)


@pytest.mark.parametrize("use_weighting", [False, True])
def test_dpo_takes_the_same_steps(use_weighting, caplog):
    rows = [{"prompt": "a" * n, "chosen": " yes" * n, "rejected": " no"} for n in range(1, 9)]

    def run(model):
        arguments = trl.DPOConfig(**SETTINGS, use_weighting=use_weighting)
        given = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer()}
        return outcome(
            trl.DPOTrainer(model, args=arguments, peft_config=lora_config(model), **given)
        )

    with kernels_run() as names:
        fused = run(granite(True))
    assert ("log_probs" in names) != use_weighting
    assert ("TRL's own loss: ours has no log_sum_sq_probs" in caplog.text) == use_weighting
    assert_close(fused, run(granite(False)), 1e-4)


def losses_on_two_ranks(folder, stage):
    from moe_train.engines.zero.private import prepare_start

    settings = {"label_names": ["labels"], "gradient_accumulation_steps": 1}
    if stage:
        prepare_start()
        zero = {"zero_optimization": {"stage": stage, "reduce_bucket_size": 2000}}
        sizes = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1}
        settings["deepspeed"] = zero | sizes | {"zero_allow_untested_optimizer": True}
    losses = []
    for fused in True, False:
        arguments = TrainingArguments(**SETTINGS | settings)  # first, so that ZeRO-3 loads in parts
        model = AutoModelForCausalLM.from_pretrained(folder)  # ZeRO-3 fails on `eager` experts
        model = moe_train.fuse(model) if fused else model
        trainer = Trainer(adapted(model), arguments, train_dataset=ROWS)
        losses.append(outcome(trainer)[0])
    return losses


@pytest.mark.parametrize("stage", sampled([(0,), (2,), (3,)], []))
def test_two_ranks_take_the_same_steps(stage):
    for fused, plain in run_ranks(2, losses_on_two_ranks, saved("granitemoe"), stage):
        assert_close(fused, plain, 1e-4)
