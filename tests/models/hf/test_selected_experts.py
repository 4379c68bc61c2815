"""`train.select_experts`, against stock transformers and against `train.only_experts`."""

import shutil

import pytest
import torch

import moe_train
from moe_train.checkpoint.catalog import open_trained
from moe_train.config.batching import Batching
from moe_train.data.corpus import prepare_corpus
from moe_train.data.sampler import Sampler
from moe_train.errors import UserError
from moe_train.training.expert_selection import fewest
from moe_train.training.setup import inputs
from tests.support.families import assert_same_logits, saved, stock
from tests.support.layouts import assert_same_run, copy_until
from tests.support.runs import series, status_of


@pytest.mark.parametrize(
    ("share", "expected"), [(0.1, [2]), (0.5, [2]), (0.51, [0, 2]), (1, [0, 2, 3])]
)
def test_the_fewest_that_carry_the_share(share, expected):
    assert fewest(torch.tensor([3.0, 0, 5, 2]), share) == expected


def test_the_choice_is_by_transformers_own_routing_weights_and_survives_a_resume(
    tuning, monkeypatch
):
    own = (
        f"model.pretrained={saved('mixtral')}",
        *tuning,
        "train.select_experts=0.5",
        "checkpoint.every=3",
    )
    run = moe_train.train(None, *own)
    config, model = moe_train.load_config(run.dir), stock(saved("mixtral"))
    stores = prepare_corpus(config.data, moe_train.load_tokenizer(run.dir)).train
    [batch] = Sampler(stores, config.data, Batching(1, 32, 1), 0).micro_batches(1, 0)
    given = {"input_ids": batch.input_ids, "position_ids": batch.position_ids, "use_cache": False}
    for layer, logits in enumerate(model(**given, output_router_logits=True).router_logits):
        best = logits[batch.valid.flatten()].softmax(1).topk(2)
        weights = best.values / best.values.sum(1, keepdim=True)
        totals = best.indices.flatten().bincount(weights.detach().flatten(), 4)
        assert config.train.selected_experts[layer] == fewest(totals, 0.5)

    wider = moe_train.train(run.dir / "config.yaml", "train.select_experts=1", "run.dir=wider").dir
    assert moe_train.load_config(wider).train.selected_experts[0] == [0, 1, 2, 3]
    assert moe_train.plan(run.dir).total_parameters == model.num_parameters()
    mean = moe_train.average(run.dir, wider, out="mean")
    assert moe_train.evaluate(mean)["val/loss"] < series(run.dir, "val/loss")[0]

    monkeypatch.setattr(inputs, "select_experts", None)
    copy = copy_until(run.dir, 3).parent
    assert_same_run(moe_train.train(None, *own, f"run.dir={copy}").dir, run.dir, 0)
    (run.dir / "status.json").unlink()
    shutil.rmtree(run.dir / "checkpoints/step-000005")
    assert moe_train.train(None, *own).dir == run.dir


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "ours"])
def test_it_trains_as_only_experts_does_with_no_state_for_the_others(family, tuning, finished_run):
    start = (
        f"run.init_from={finished_run.dir}"
        if family == "ours"
        else f"model.pretrained={saved(family)}"
    )
    own, chosen = (start, *tuning, "optim={lr: 0.01, weight_decay: 0}"), "{0: [2], 1: [0, 3]}"
    apart = moe_train.train(None, *own, f"train.selected_experts={chosen}", "run.dir=apart").dir
    masked = moe_train.train(None, *own, f"train.only_experts={chosen}", "run.dir=masked").dir
    assert_same_run(apart, masked, 1e-4)
    assert not status_of(apart)["alarms"]

    def state(run):
        entries = open_trained(run).manifest.tensors.items()
        return sum(torch.Size(e.shape).numel() for key, e in entries if key.startswith("optimizer"))

    assert state(apart) == state(masked) * 3 / 8
    moe_train.export(apart, "out", dtype="fp32")
    assert_same_logits(stock("out"), moe_train.load_model(masked))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((), "needs a trained model"),
        (("llama",), "needs a model that starts with experts"),
        (("mixtral", "train.lora.rank=2"), "says what trains"),
    ],
)
def test_what_it_cannot_serve_is_refused(overrides, message, tuning):
    own = [word if "=" in word else f"model.pretrained={saved(word)}" for word in overrides]
    with pytest.raises(UserError, match=message):
        moe_train.train(None, *tuning, *own, "train.select_experts=0.5")
