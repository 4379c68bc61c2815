"""DPO against TRL's trainer, and on the forms in which pairs are published."""

import json
import math
import shutil
from pathlib import Path

import datasets
import peft
import pytest
import transformers
import trl

import moe_train
from moe_train.errors import UserError
from moe_train.loading.opening import open_run
from tests.families.tiny import saved as saved_family
from tests.support.chats import prepared
from tests.support.families import saved, stock
from tests.support.layouts import copy_until
from tests.support.models import assert_close
from tests.support.pairs import TEMPLATE, dpo_settings, pairs
from tests.support.runs import repeatable_lines, series
from tests.support.templates import said

PLAIN_SGD = (
    "optim={name: sgd, lr: 0.05, schedule: constant, warmup_steps: 0, weight_decay: 0}",
    "train={steps: 3, clip: 0, precision: fp32}",
    "balance={load: 0, z: 0}",
    "objective.beta=0.3",
)


def whole_batches(*overrides):
    """A run whose every step has all the pairs."""
    rows = moe_train.describe_data(None, *overrides, "train.batch_size=1").sources[0].rows
    return moe_train.train(None, *overrides, f"train.batch_size={rows}", "train.micro_batch_size=1")


def by_trl(folder, rows, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.eos_token
    arguments = trl.DPOConfig(
        "trl",
        beta=0.3,
        optim="sgd",
        learning_rate=0.05,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        max_steps=3,
        per_device_train_batch_size=len(rows),
        router_aux_loss_coef=0,
        logging_steps=1,
        gradient_checkpointing=False,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
    )
    data = datasets.Dataset.from_list(rows)
    return trl.DPOTrainer(
        stock(folder), args=arguments, train_dataset=data, processing_class=tokenizer, **options
    )


@pytest.mark.parametrize("lora", [False, True])
def test_three_steps_give_trls_losses_rewards_and_weights(lora, tuning):
    folder, rows = saved("qwen3_moe"), pairs(7)
    own = f"model.pretrained={folder}", *tuning, *dpo_settings(rows, pairs(2, 1)), *PLAIN_SGD
    if lora:
        own += "train.lora={rank: 2, targets: [q_proj, o_proj]}", "recovery.max_rollbacks=1"
        adapted = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "o_proj"])
    run = whole_batches(*own)
    trainer = by_trl(
        folder, rows, **({"peft_config": adapted} if lora else {"ref_model": stock(folder)})
    )
    for name, parameter in trainer.model.named_parameters():
        if "lora_A" in name:
            start = open_run(run.dir / "checkpoints/step-000000")
            parameter.data.copy_(start.read(name.removeprefix("base_model.model.")))
    trainer.train()

    names = {"loss": "loss", "reward_margin": "rewards/margins", "reward_chosen": "rewards/chosen"}
    for ours, theirs in names.items():
        expected = [float(line[theirs]) for line in trainer.state.log_history[:3]]
        assert list(series(run.dir, f"train/{ours}").values()) == pytest.approx(expected, abs=1e-5)
    assert series(run.dir, "train/loss")[3] < math.log(2) - 0.01
    expected = trainer.model.merge_and_unload() if lora else trainer.model
    assert_close(moe_train.load_model(run.dir, merge=True).state_dict(), expected.state_dict())


def test_it_raises_the_held_out_accuracy_resumes_and_is_evaluated_as_it_trained(tuning):
    folder = shutil.copytree(saved("mixtral"), "start")
    own = f"model.pretrained={folder}", *tuning, *dpo_settings(pairs(40), pairs(20, 1))
    run = moe_train.train(None, *own, "optim.lr=0.003", "checkpoint.every=3")
    accuracy = series(run.dir, "val/reward_accuracy")
    assert (accuracy[0], series(run.dir, "val/loss")[0]) == (0, pytest.approx(math.log(2)))
    assert accuracy[5] > 0.9
    assert moe_train.evaluate(run.dir)["val/loss"] == pytest.approx(
        run.metrics["val/loss"], rel=1e-4
    )
    assert repeatable_lines(moe_train.train(copy_until(run.dir, 3)).dir) == repeatable_lines(
        run.dir
    )

    changed = stock(folder)
    changed.lm_head.weight.data += 1
    for path in Path(folder).glob("model*"):
        path.unlink()
    changed.save_pretrained(folder)
    with pytest.raises(UserError, match="other weights than when this run began"):
        moe_train.train(copy_until(run.dir, 3))
    shutil.rmtree(folder)
    Path("text.txt").write_text("Some text.")
    assert "val/perplexity" in moe_train.evaluate(run.dir, "text.txt")
    assert moe_train.generate(run.dir, "12", max_new_tokens=2).startswith("12")


def test_a_recurrent_model_keeps_its_pairs_and_lets_no_answer_see_the_other(tuning):
    folder, rows = saved_family("lfm2_moe"), pairs(5)
    own = f"model.pretrained={folder}", *tuning, *dpo_settings(rows, pairs(2, 1)), *PLAIN_SGD
    trainer = by_trl(folder, rows, ref_model=stock(folder))
    trainer.train()
    expected = [float(line["loss"]) for line in trainer.state.log_history[:3]]
    found = series(whole_batches(*own).dir, "train/loss")
    assert list(found.values()) == pytest.approx(expected, abs=1e-5)


def learnt(row, seq_len=256):
    """The text of each side of a pair, and the part of it that is scored."""
    Path("val.jsonl").write_text(json.dumps({"prompt": "p", "chosen": "c", "rejected": "r"}))
    corpus = prepared([row], pairs=True, val="val.jsonl", seq_len=seq_len)
    decode, pieces = corpus.tokenizer.decode, corpus.train["data"].row(0, seq_len)
    return [(decode(ids), decode(targets[targets >= 0])) for ids, targets, _ in pieces]


USER, GOOD, BAD = said("user", "Hi"), said("assistant", "Yes"), said("assistant", "No")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": "Yes", "rejected": "No"},
        {"prompt": "Hi", "chosen": "Hi Yes", "rejected": "Hi No"},
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Hi", "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
        {"instruction": "Hi", "input": "", "chosen": "Yes", "rejected": "No"},
        {"conversations": [{"from": "human", "value": "Hi"}], "chosen": GOOD, "rejected": BAD},
        {"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
)
def test_each_published_form_gives_the_same_pair(row):
    assert learnt(row) == [
        (f"user>Hi<|e|>assistant>{text}", f"{text}<|e|>") for text in ("Yes", "No")
    ]


def test_only_the_answers_after_the_shared_turns_count_and_the_longer_one_is_cut():
    shared = [USER, said("assistant", "Hm"), USER]
    row = {"chosen": [*shared, said("assistant", "y" * 99)], "rejected": [*shared, BAD]}
    (long, scored), (short, other) = learnt(row, seq_len=100)
    assert (other, scored) == ("No<|e|>", "y" * (100 - 2 * (len(short) - 2 - 4 * 3) - 2 + 1))
    assert long.startswith(short[:-2])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi", "chosen": "Sure"}, "line 1: data.pairs needs a chosen and a rejected"),
        ({"text": "Hi"}, "data.pairs needs a chosen and a rejected"),
        ({"prompt": "Hi", "chosen": "Yes", "rejected": "Yes"}, "lack two different answers"),
        ({"prompt": "Hi", "chosen": "Sure", "rejected": ""}, "lack two different answers"),
        (
            {"chosen": [USER, GOOD], "rejected": [said("user", "Ho"), BAD]},
            "two different answers to one prompt",
        ),
    ],
)
def test_what_is_no_pair_is_named(row, message):
    with pytest.raises(UserError, match=message):
        learnt(row)


def test_qlora_starts_level_with_its_reference_and_is_evaluated_from_its_own_weights(tuning):
    folder = shutil.copytree(saved("mixtral"), "start")
    own = f"model.pretrained={folder}", *tuning, *dpo_settings(pairs(20), pairs(6, 1))
    own += "model.quantize=int8", "train={lora: {rank: 2}, steps: 2, precision: fp32}"
    with pytest.raises(UserError, match="same weights with the adapters as they began"):
        moe_train.train(None, *own, "train.unfreeze=router")
    run = moe_train.train(None, *own)
    assert series(run.dir, "val/reward_margin")[0] == 0
    shutil.rmtree(folder)
    assert moe_train.evaluate(run.dir)["val/loss"] == pytest.approx(
        run.metrics["val/loss"], abs=1e-5
    )


def test_the_reference_stays_the_checkpoint_that_it_was_when_its_run_goes_on(tuning):
    first = moe_train.train(None, f"model.pretrained={saved('mixtral')}", *tuning, "run.dir=sft")
    own = "run.init_from=sft", *tuning, *dpo_settings(pairs(20), pairs(6, 1)), "optim.lr=0.003"
    run = moe_train.train(None, *own, "train.steps=2")
    moe_train.train(first.dir, "train.steps=7", "optim.lr=0.01")
    assert moe_train.evaluate(run.dir)["val/loss"] == pytest.approx(
        run.metrics["val/loss"], abs=1e-5
    )
