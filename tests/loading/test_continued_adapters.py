"""A run starts where its LoRA parent ended, quantised or not."""

import json
import math
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import moe_train
from moe_train.errors import UserError
from moe_train.loading import starting_point
from tests.support.families import saved
from tests.support.layouts import assert_same_run, copy_until, train_on
from tests.support.new_tokens import chat_tokenizer
from tests.support.pairs import dpo_settings, pairs
from tests.support.runs import series


@pytest.fixture(scope="module", params=["nf4", pytest.param("int8", marks=pytest.mark.matrix)])
def parent(request, tuning, tmp_path_factory):
    """A QLoRA run with two new tokens, whose change is far below its quantisation error."""
    folder = tmp_path_factory.mktemp("parent")
    settings = (
        f"model={{pretrained: {saved('mixtral', wide=True)}, quantize: {request.param}}}",
        f"data.tokenizer={chat_tokenizer(folder / 'tokenizer')}",
        "train={steps: 3, lora: {rank: 2}}",
        "optim.lr=1e-3",
    )
    return moe_train.train(None, *tuning, *settings, f"run.dir={folder / 'run'}").dir


def test_more_training_goes_on_with_the_same_adapters_on_the_original_base(parent, tuning):
    run = moe_train.train(None, *tuning, f"run.init_from={parent}", "train.steps=1").dir
    before, after = series(parent, "val/loss").values()
    assert before - after > 0.01
    assert series(run, "val/loss")[0] == pytest.approx(after, abs=1e-5)
    assert moe_train.export(run, "out", format="adapter").in_full == ()
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert config["trainable_token_indices"]["lm_head"] == [257, 258]


def dpo_from(parent, tuning):
    steps = "train.steps=2", "checkpoint.every=1", "optim.lr=1e-3"
    return *tuning, f"run.init_from={parent}", *dpo_settings(pairs(20), pairs(6, 1)), *steps


def assert_keeps_its_reference(run):
    assert series(run, "val/loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert_same_run(moe_train.train(copy_until(run, 1)).dir, run)
    margin = series(run, "val/reward_margin")[2]
    assert margin > 0.001
    assert moe_train.evaluate(run)["val/reward_margin"] == pytest.approx(margin, abs=1e-5)


def test_dpo_starts_as_the_parent_and_level_with_its_reference(parent, tuning):
    assert_keeps_its_reference(moe_train.train(None, *dpo_from(parent, tuning)).dir)
    still = moe_train.train(None, *dpo_from(parent, tuning), "optim.lr=0").dir
    weights = (moe_train.load_model(run, merge=True).state_dict() for run in (still, parent))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)


def test_a_stored_run_that_merged_its_parents_adapters_keeps_its_reference(parent, tuning):
    with (
        patch.object(starting_point, "continues_adapters", lambda *_: False),
        patch.object(starting_point, "refuse_lost_tuning", lambda *_: None),
    ):
        run = moe_train.train(None, *dpo_from(parent, tuning)).dir
    assert_keeps_its_reference(run)


@pytest.mark.parametrize("change", ["rank=4", "alpha=1", "targets=q_proj"])
def test_other_adapters_are_refused(change, parent, tuning):
    key = change.partition("=")[0]
    with pytest.raises(UserError, match=rf"Set train\.lora\.{key} .* or model\.quantize=null"):
        moe_train.train(None, *tuning, f"run.init_from={parent}", f"train.lora.{change}")


def test_an_average_of_qlora_checkpoints_is_not_rounded_back_to_its_base(parent, tuning):
    moe_train.average(parent, parent, out="average")
    settings = "run.init_from=average", "train.lora.rank=2"
    quantize = f"model.quantize={moe_train.load_config(parent).model.quantize}"
    with pytest.raises(UserError, match=r"would round the tuning of .*average away"):
        moe_train.train(None, *tuning, *settings, quantize)


def test_a_child_that_is_not_quantised_starts_from_the_expanded_base(parent, tuning):
    settings = f"run.init_from={parent}", "model.quantize=null", "train.steps=1"
    run = moe_train.train(None, *tuning, *settings).dir
    assert series(run, "val/loss")[0] == pytest.approx(series(parent, "val/loss")[3], abs=1e-5)


@pytest.mark.matrix
@pytest.mark.parametrize("layout", ["zero2", "zero3+ep2", "fsdp"])
def test_sharded_ranks_start_from_the_same_adapters(layout, parent, tuning):
    settings = *dpo_from(parent, tuning), "optim={name: sgd, lr: 0.1}"
    assert_same_run(*(train_on(each, 2, None, *settings) for each in (layout, "single")))
