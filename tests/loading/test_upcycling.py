import shutil
from unittest.mock import patch

import pytest
import torch

import moe_train
from moe_train.cli import main
from moe_train.loading import upcycling
from moe_train.loading.transformers_source import TransformersSource
from tests.support.families import UPCYCLED, assert_same_logits, logits_of, saved, stock


def upcycled(family, tuning, *overrides):
    """As it starts."""
    own = f"model.pretrained={saved(family)}", "model.moe.experts=4", "optim.lr=0", "train.steps=1"
    return moe_train.load_model(moe_train.train(None, *tuning, *own, *overrides).dir, merge=True)


@pytest.mark.parametrize(
    ("family", "moe"),
    [
        *((family, "top_k: 2") for family in UPCYCLED),
        ("llama", "experts: 6, expert_size: 8"),
        ("qwen3", "experts: 8, expert_size: 12, top_k: 4, router: sigmoid, scale: 2.5"),
        ("qwen2", "layers: [1], shared_experts: 1"),
        ("llama", "groups: {a: {experts: 3, top_k: 2}, b: {experts: 1, router: hash}}"),
    ],
)
def test_an_upcycled_model_starts_with_the_dense_logits(family, moe, tuning, caplog):
    model = upcycled(family, tuning, f"model.moe={{{moe}}}")
    assert_same_logits(model, stock(saved(family)))
    assert "does not start as the dense one" not in caplog.text
    assert hasattr(model.model.layers[0].mlp, "experts") == ("layers" not in moe)


def test_the_training_path_computes_the_dense_loss_too(tuning):
    """With its fused attention, and documents packed."""
    for family in ("qwen2", "mistral"):
        own = f"model.pretrained={saved(family)}", *tuning, "optim.lr=0", "train.steps=1"
        dense, routed = (moe_train.train(None, *own, f"model.moe.experts={n}") for n in (0, 4))
        assert routed.metrics["val/loss"] == pytest.approx(dense.metrics["val/loss"], abs=1e-5)


def test_paths_can_be_added_behind_a_warm_up(tuning):
    model = upcycled("llama", tuning, "model.paths={enabled: true, warmup_steps: 9}")
    assert_same_logits(model, stock(saved("llama")))


@pytest.mark.parametrize("moe", ["top_k: 1", "router: relu", "expert_size: 12, top_k: 3"])
def test_a_start_that_differs_from_the_dense_model_is_announced(moe, tuning, caplog):
    model = upcycled("llama", tuning, f"model.moe={{{moe}}}")
    assert (logits_of(model) - logits_of(stock(saved("llama")))).abs().max() > 0.01
    assert "does not start as the dense one" in caplog.text


def test_each_expert_draws_its_own_share_of_neurons_anew(tuning):
    experts = upcycled("llama", tuning, "model.reinit_fraction=0.25").model.layers[0].mlp.experts
    dense = stock(saved("llama")).model.layers[0].mlp
    ours = *experts.gate_up_proj.chunk(2, 1), experts.down_proj.mT
    theirs = dense.gate_proj.weight, dense.up_proj.weight, dense.down_proj.weight.T
    gate, up, down = ((new != old).any(2) for new, old in zip(ours, theirs, strict=True))
    assert gate.sum(1).tolist() == [6] * 4
    assert torch.equal(gate, up)
    assert torch.equal(gate, down)
    assert len(gate.unique(dim=0)) == 4
    assert ours[0][gate].std().item() == pytest.approx(0.2, rel=0.15)


@pytest.mark.parametrize(
    ("family", "moe", "cause"),
    [
        ("gpt2", "experts: 4", "needs one of llama, mistral, qwen2, qwen3"),
        ("llama", "experts: 4, expert_size: 7", "must divide the MLP's width (24)"),
        ("llama", "experts: 4, expert_size: 8", "must be a multiple of 3"),
        ("llama", "experts: 4, layers: [2]", "from 0 to 1"),
        ("llama", "expert_size: 12", "give model.moe.experts to upcycle it"),
        ("llama", "router: sigmoid", "give model.moe.experts to upcycle it"),
    ],
)
def test_what_cannot_be_upcycled_exits_2(family, moe, cause, tuning, capsys):
    assert (
        main(["train", f"model.pretrained={saved(family)}", *tuning, f"model.moe={{{moe}}}"]) == 2
    )
    assert cause in capsys.readouterr().err


def test_a_run_that_starts_from_an_upcycled_one_takes_no_preset_either(tuning):
    first = moe_train.train(
        None, *tuning, f"model.pretrained={saved('llama')}", "model.moe.experts=4"
    )
    second = moe_train.train(None, *tuning, f"run.init_from={first.dir}")
    optim = moe_train.load_config(second.dir).optim
    assert (optim.schedule, optim.lr) == ("cosine", 5e-5)


def with_lora(tuning):
    own = "model.moe.experts=4", "train={steps: 2, lora: {rank: 2}}", "checkpoint.every=1"
    return None, *tuning, f"model.pretrained={saved('llama')}", *own


def test_new_routers_train_beside_lora_also_after_a_resume(tuning):
    run = moe_train.train(*with_lora(tuning))
    assert moe_train.load_config(run.dir).train.unfreeze == ["router"]
    resumed = moe_train.train(*with_lora(tuning), f"run.dir={run.dir}", "train.steps=3")
    assert resumed.metrics["grad/router"] > 0
    assert "moe/drift" not in resumed.metrics  # new routers are judged against even routing
    hashed = moe_train.train(*with_lora(tuning), "model.moe.router=hash")
    assert moe_train.load_config(hashed.dir).train.unfreeze == []


@pytest.mark.parametrize("part", ["lora: {rank: 2}, unfreeze: norm", "only_experts: [0]"])
def test_new_routers_are_not_left_random_by_training_only_other_parts(part, tuning):
    settings = f"model.pretrained={saved('llama')}", "model.moe.experts=4", f"train={{{part}}}"
    with pytest.raises(moe_train.UserError, match=r"add router to train\.unfreeze"):
        moe_train.train(None, *tuning, *settings)


def test_a_run_that_a_release_began_with_frozen_routers_resumes_so(tuning):
    with (
        patch.object(TransformersSource, "dtype", lambda _: None),  # which that did not record
        patch.object(upcycling, "_routers_learn", lambda _: False),
    ):
        run = moe_train.train(*with_lora(tuning), "train.unfreeze=[]")
    shutil.rmtree(run.dir / "checkpoints/step-000002")
    (run.dir / "status.json").unlink()
    resumed = moe_train.train(*with_lora(tuning), f"run.dir={run.dir}")
    assert (resumed.dir, resumed.metrics["val/loss"]) == (run.dir, run.metrics["val/loss"])
    assert "grad/router" not in resumed.metrics
