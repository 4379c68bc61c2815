"""LoRA's targets and dropout, as other tools' recipes write them."""

from unittest.mock import patch

import peft
import pytest
import torch

import moe_train
from moe_train.config.lora import LoraConfig
from moe_train.errors import UserError
from moe_train.models.finetune import lora_targets
from moe_train.models.finetune.lora import add_adapters, draw_dropout
from moe_train.models.hf.layer import adopt_layers
from tests.support.families import assert_same_logits, saved, stock
from tests.support.layouts import assert_same_run, copy_until
from tests.support.runs import series

USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
STACKS = {"experts.gate_up_proj", "experts.down_proj"}


def adapted(family, targets):
    """The weights of the last block that get adapters, by the last two parts of their names."""
    adopt_layers(model := stock(saved(family)))
    names = add_adapters(model, LoraConfig(rank=2, targets=targets))
    paths = (name.removesuffix(".weight") for name in names if ".1." in name)
    return {".".join(path.split(".")[-2:]) for path in paths}


def tune(family, tuning, *overrides):
    settings = f"model.pretrained={saved(family)}", "optim.lr=0.02", "train.steps=2"
    return moe_train.train(None, *tuning, *settings, "train.lora.rank=2", *overrides).dir


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "granitemoe", "gpt_oss", "llama4_text"])
def test_the_seven_usual_targets_and_all_linear_reach_every_familys_experts(family):
    attention = {f"self_attn.{letter}_proj" for letter in "qkvo"}
    assert adapted(family, USUAL) >= attention | STACKS
    assert adapted(family, ["all-linear"]) >= adapted(family, USUAL)


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    [
        ("mixtral", ["w1", "w2", "w3"], STACKS),
        ("mixtral", ["block_sparse_moe.experts.w2"], {"experts.down_proj"}),
        ("granitemoe", ["input_linear", "output_linear"], STACKS),
        ("qwen2_moe", ["experts.up_proj"], {"experts.gate_up_proj"}),
        ("qwen2_moe", ["shared_expert.up_proj"], {"shared_expert.up_proj"}),
        ("qwen2_moe", ["layers.0.mlp.experts.up_proj"], set()),
    ],
)
def test_a_weight_answers_to_the_names_in_its_familys_files(family, targets, expected):
    assert adapted(family, targets) == expected


@pytest.mark.parametrize("targets", ["all-linear", None])
def test_all_linear_is_the_default_and_adapts_what_peft_does_beside_convolutions(targets):
    theirs = peft.get_peft_model(stock(saved("lfm2")), peft.LoraConfig(target_modules="all-linear"))
    ours = add_adapters(stock(saved("lfm2")), LoraConfig(rank=2, targets=targets))
    assert set(ours) == {f"{name}.weight" for name in theirs.targeted_module_names}
    assert "model.layers.0.conv.in_proj.weight" in ours


@pytest.mark.parametrize("target", ["w1", "lm_head", "proj", "experts.0.up_proj"])
def test_a_target_that_matches_nothing_is_refused_among_others_that_do(target):
    with pytest.raises(UserError, match=f"has {target}, which matches no weight.*train.unfreeze"):
        adapted("qwen2_moe", ["q_proj", target])


@pytest.mark.parametrize(
    ("family", "target", "optimizer", "outputs"),
    [
        ("mixtral", "w3", "muon", range(24, 48)),
        ("qwen3_moe", "gate_proj", "adamw", range(8)),
        ("gpt_oss", "up_proj", "adamw", range(1, 48, 2)),  # interleaved, and stored [E, in, out]
    ],
)
def test_one_half_of_a_stack_is_adapted_alone(family, target, optimizer, outputs, tuning):
    run = tune(family, tuning, f"train.lora.targets={target}", f"optim.name={optimizer}")
    models = moe_train.load_model(run, merge=True), stock(saved(family))
    after, before = (model.model.layers[0].mlp.experts.gate_up_proj for model in models)
    moved = (after != before).any(0).any(0 if family == "gpt_oss" else 1)
    assert moved.nonzero().flatten().tolist() == list(outputs)


def test_a_stored_run_keeps_the_adapters_that_its_targets_reached_then(tuning):
    settings = "train.lora.targets=[gate_proj, up_proj]", "checkpoint.every=1"
    with patch.object(lora_targets, "_other_names", lambda _, names: {n: {} for n in names}):
        run = tune("qwen2_moe", tuning, *settings)
    resumed = moe_train.train(copy_until(run, 1)).dir
    assert_same_run(resumed, run)
    models = moe_train.load_model(resumed, merge=True), stock(saved("qwen2_moe"))
    after, before = (model.model.layers[0].mlp for model in models)
    assert after.experts.gate_up_proj.equal(before.experts.gate_up_proj)
    assert not after.shared_expert.up_proj.weight.equal(before.shared_expert.up_proj.weight)
    moe_train.export(resumed, "out", format="adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(models[1], "out"), models[0], 1e-4)


def test_a_stored_hybrid_keeps_the_adapters_that_the_default_gave_it_then(tuning):
    with patch.object(lora_targets, "_is_called", return_value=False):  # as the default was
        run = tune("lfm2", tuning, "checkpoint.every=1")
    assert moe_train.load_config(run).train.lora.targets is None
    resumed = moe_train.train(copy_until(run, 1)).dir
    assert_same_run(resumed, run)
    child = moe_train.train(None, *tuning, f"run.init_from={resumed}", "train.steps=1").dir
    before = stock(saved("lfm2")).model.layers[0].conv.in_proj.weight
    for folder, is_adapted in (resumed, False), (child, False), (tune("lfm2", tuning), True):
        after = moe_train.load_model(folder, merge=True).model.layers[0].conv.in_proj.weight
        assert after.equal(before) != is_adapted


@pytest.mark.parametrize("family", ["qwen3_moe", "ernie4_5_moe"])  # on the fused op, and off it
def test_dropout_hides_its_share_of_inputs_from_every_adapter_in_training_only(family):
    settings = {"model": {"pretrained": str(saved(family))}, "data": {"train": "builtin"}}
    config = moe_train.load_config(settings, "train.lora={rank: 2, dropout: 0.25}")
    adopt_layers(model := stock(saved(family)))
    add_adapters(model, config.train.lora)
    torch.manual_seed(0)
    factors = {name: p for name, p in model.named_parameters() if "lora_" in name}
    for factor in factors.values():
        torch.utils.swap_tensors(factor, torch.nn.Parameter(0.1 * torch.randn(factor.shape)))

    def unseen_inputs(step):
        draw_dropout(model, config, step, torch.device("cpu"))
        tokens = torch.arange(256).view(4, 64)
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        gradients = torch.autograd.grad(loss, [p for n, p in factors.items() if "lora_A" in n])
        return [(gradient == 0).all(-2) for gradient in gradients]

    model.eval()
    assert not any(unseen.any() for unseen in unseen_inputs(1))
    model.train()
    first, second = unseen_inputs(1), unseen_inputs(2)
    for dimensions in (1, 2):  # the matrices, and the stacks
        unseen = torch.cat([x.flatten() for x in first if x.ndim == dimensions])
        assert unseen.float().mean() == pytest.approx(0.25, abs=0.1)
    assert not all(map(torch.equal, first, second))


def test_dropout_changes_the_steps_but_not_validation_and_resumes_exactly(tuning):
    settings = "train.lora.targets=experts", "train.steps=3", "checkpoint.every=2"
    plain = tune("mixtral", tuning, *settings)
    run = tune("mixtral", tuning, *settings, "train.lora.dropout=0.5")
    assert series(run, "train/loss")[3] != pytest.approx(series(plain, "train/loss")[3], abs=1e-4)
    merged = moe_train.evaluate(run)["val/loss"]
    assert series(run, "val/loss")[3] == pytest.approx(merged, abs=1e-5)
    assert_same_run(moe_train.train(copy_until(run, 2)).dir, run)
