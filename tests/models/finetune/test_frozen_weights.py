"""Training part of a model: freezing, chosen experts, learning-rate multipliers and LoRA."""

import sys

import peft
import pytest
import torch
from safetensors.torch import load_file

import moe_train
from moe_train.cli import main
from moe_train.models.components import dissect
from moe_train.models.hf.layer import observe_layers
from tests.support.families import assert_same_logits, saved, stock
from tests.support.models import assert_close
from tests.support.peft_peer import Peer, watched_run
from tests.support.runs import lines_of, series


def changes(family, tuning, *overrides):
    """The run, and what it added to each weight."""
    run = moe_train.train(
        None, f"model.pretrained={saved(family)}", *tuning, "optim.lr=0.01", *overrides
    )
    before, after = (
        stock(saved(family)).state_dict(),
        moe_train.load_model(run.dir, merge=True).state_dict(),
    )
    return run, {name: after[name] - before[name] for name in before}


def components_in(family, moved):
    observe_layers(model := stock(saved(family)))
    components = dissect(model).components
    return {components[name] for name, change in moved.items() if change.any()}


def test_frozen_components_stay_put_and_have_no_gradient_or_optimizer_state(tuning):
    run, moved = changes("qwen2_moe", tuning, "train.freeze=[experts, embedding]")
    assert components_in("qwen2_moe", moved) == {"attention", "router", "norm", "output"}
    assert "grad/experts" not in run.metrics
    state = load_file(run.dir / "checkpoints/step-000005/optimizer-00000.safetensors")
    assert not [name for name in state if "expert" in name or "embed" in name]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_only_the_chosen_experts_move(family, optimizer, tuning):
    own = "train={only_experts: {1: [0, 3]}, unfreeze: router}", f"optim.name={optimizer}"
    _, moved = changes(family, tuning, *own)
    assert components_in(family, moved) == {"experts", "router"}
    for name, change in moved.items():
        if "expert" in name:
            chosen = [0, 3] if ".1.mlp.experts." in name else []
            assert change.reshape(len(change), -1).any(1).nonzero().flatten().tolist() == chosen


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_a_multiplier_scales_its_component_s_update_and_no_other(optimizer, tuning):
    own = "train.steps=1", f"optim={{name: {optimizer}, lr: 1}}"
    _, plain = changes("mixtral", tuning, *own)
    run, scaled = changes("mixtral", tuning, *own, "optim.lr_scale={experts: 0.25, embedding: 2}")
    factors = {name: 0.25 if ".experts." in name else 2 if "embed" in name else 1 for name in plain}
    assert_close(scaled, {name: factors[name] * change for name, change in plain.items()})
    assert run.metrics["train/lr"] == 0.5


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "deepseek_v3", "gpt2"])
def test_lora_reaches_each_expert_and_merging_keeps_the_loss(family, tuning):
    run, moved = changes(family, tuning, "train.lora.rank=2")
    assert components_in(family, moved) <= {"attention", "experts", "mlp"}
    base = changes(family, tuning, "train.steps=1")[0].metrics
    first = lines_of(run.dir)[1]  # before any update, the routing figures are the base model's
    assert first.get("aux/load") == pytest.approx(base.get("aux/load"))
    stacks = [change for change in moved.values() if change.ndim == 3]
    assert len(stacks) >= 2 or family == "gpt2"
    for change in stacks:
        assert torch.linalg.matrix_rank(change, rtol=1e-3).tolist() == [2] * 4
    assert moe_train.evaluate(run.dir)["val/loss"] == pytest.approx(
        run.metrics["val/loss"], abs=1e-5
    )


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_merged_model_has_the_logits_of_peft_s_with_the_same_adapters(family, tuning):
    run, moved = changes(
        family, tuning, "train.lora={rank: 2, alpha: 7, targets: [q_proj, experts]}"
    )
    assert not moved["model.layers.0.self_attn.k_proj.weight"].any()
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, lora_alpha=7, target_modules=["q_proj"], target_parameters=stacks)
    theirs = peft.inject_adapter_in_model(config, stock(saved(family)))
    stored = load_file(run.dir / "checkpoints/step-000005/model-00000.safetensors")
    for name, parameter in theirs.named_parameters():
        path, _, side = name.removesuffix(".default.weight").rpartition(".")
        if ".experts" in path and "lora" in side:  # peft wraps their module once for each stack
            stack = "gate_up_proj" if "base_layer" in path else "down_proj"
            ours = stored[f"model/{path.removesuffix('.base_layer')}.{side}_{stack}"]
            ours = ours if side == "lora_A" else ours.view(4, -1, 2).permute(1, 2, 0)
            parameter.data = ours.reshape(parameter.shape)
        elif "lora" in side:
            parameter.data = stored[f"model/{name}"].view_as(parameter)
    assert_same_logits(moe_train.load_model(run.dir), theirs)


@pytest.mark.parametrize("family", ["granitemoe", "qwen2_moe", "gpt_oss"])
def test_losses_and_adapters_gradients_are_peft_s(family, tuning):
    overrides = f"model.pretrained={saved(family, torch.bfloat16)}", *tuning, "optim.lr=0.01"
    overrides += "train={lora: {rank: 3}, precision: fp32, steps: 3}", "balance={load: 0, z: 0}"
    run, _, _, gradients = watched_run(*overrides)
    peer = Peer(*overrides)
    losses = [loss for loss, _ in peer.steps()]
    assert list(series(run.dir, "train/loss").values()) == pytest.approx(losses, abs=1e-5)
    assert run.metrics["val/loss"] == pytest.approx(peer.validation_loss(), abs=1e-5)
    assert all(gradient.any() for gradient in gradients.values())
    assert_close(peer.as_peft(gradients), {name: p.grad for name, p in peer.trained.items()})


def test_lora_starts_as_the_base_and_adapts_a_run_of_our_own(finished_run, tuning):
    own = *tuning, f"run.init_from={finished_run.dir}", "train.lora.rank=2"
    still, moving = (moe_train.train(None, *own, f"optim.lr={lr}") for lr in (0, 0.01))
    assert_same_logits(moe_train.load_model(still.dir), moe_train.load_model(finished_run.dir), 0)
    assert moving.metrics["val/loss"] < still.metrics["val/loss"]
    again = moe_train.train(None, *tuning, f"run.init_from={moving.dir}", "optim.lr=0")
    assert again.metrics["val/loss"] == pytest.approx(moving.metrics["val/loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        ("lora: {rank: 2, targets: [q_proj, w4]}", "has w4, which matches no weight"),
        ("lora: {rank: 2, targets: router}", "choose from attention, experts, q_proj"),
        ("lora: {rank: 2}, freeze: norm", "train.freeze is not needed"),
        ("only_experts: [4]", "choose from 0 to 3"),
        ("only_experts: {2: 0}", "the routed ones are [0, 1]"),
        ("freeze: mlp", "the model has only embedding"),
        ("freeze: [embedding, attention, router, experts, norm, output]", "nothing to train"),
    ],
)
def test_a_choice_that_matches_nothing_exits_2(train, cause, tuning, capsys):
    assert (
        main(["train", f"model.pretrained={saved('mixtral')}", *tuning, f"train={{{train}}}"]) == 2
    )
    assert cause in capsys.readouterr().err


def test_a_missing_extra_prints_its_install_line(tuning, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert (
        main(["train", f"model.pretrained={saved('mixtral')}", *tuning, "train.lora.rank=2"]) == 2
    )
    assert "pip install '.[lora]'" in capsys.readouterr().err
