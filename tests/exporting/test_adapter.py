import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch

import moe_train
from moe_train.cli import main
from moe_train.exporting import adapter
from tests.support.families import MOE, assert_same_logits, logits_of, saved, stock
from tests.support.models import assert_close
from tests.support.pairs import dpo_settings, pairs

ELSEWHERE = """
import sys, torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM
probe = torch.arange(240).view(12, 20) * 7 % 251
loaders = AutoPeftModelForCausalLM, AutoModelForCausalLM
torch.save([loader.from_pretrained("out")(probe).logits for loader in loaders], "found.pt")
assert not [name for name in sys.modules if name.startswith("moe_train")]
"""
LORA = "train.lora={rank: 2, alpha: 3}"


@pytest.fixture
def tune(tuning):
    def train(base, *overrides):
        settings = f"model.pretrained={base}", "optim.lr=0.02", "train.steps=2"
        return moe_train.train(None, *tuning, *settings, *overrides).dir

    return train


def assert_peft_computes(run, base):
    loaded = peft.PeftModel.from_pretrained(stock(base), "out")
    assert_same_logits(loaded, moe_train.load_model(run), 1e-4)
    assert_same_logits(loaded.merge_and_unload(), moe_train.load_model(run), 1e-4)
    assert (logits_of(loaded) - logits_of(stock(base))).abs().max() > 0.01


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.matrix)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("granitemoe", "null"),
        ("qwen2_moe", "[gate_proj, experts.down_proj]"),  # names that peft could take for others
        ("gpt_oss", "[gate_up_proj]"),
        ("gpt2", "null"),
        *(slow(family, "null") for family in MOE if family != "granitemoe"),
        slow("deepseek_v3", "[mlp]"),
    ],
)
def test_peft_loads_an_adapter_with_the_runs_logits(family, targets, tune):
    run = tune(saved(family), LORA, f"train.lora.targets={targets}")
    assert moe_train.export(run, "out", format="adapter").in_full == ()
    assert_peft_computes(run, saved(family))


@pytest.mark.parametrize(
    ("family", "override", "module"),
    [
        ("granitemoe", "train.unfreeze=[router, norm]", "model.layers.1.block_sparse_moe.router"),
        ("glm4_moe", "balance.bias_rate=0.1", "model.layers.1.mlp.gate"),
        ("qwen3_moe", "train.unfreeze=[embedding]", "lm_head"),  # which is tied
        ("gpt_oss", "train.unfreeze=[attention]", "model.layers.0.self_attn"),  # and has adapters
        slow("mixtral", "train.unfreeze=[experts, output]", "model.layers.0.mlp.experts"),
        slow("mixtral", "train.unfreeze=[router, embedding]", "model.layers.0.mlp.gate"),
    ],
)
def test_what_else_the_run_changed_is_carried_in_full(family, override, module, tune):
    run = tune(saved(family), LORA, override)
    assert module in moe_train.export(run, "out", format="adapter").in_full
    assert_peft_computes(run, saved(family))


def test_what_an_earlier_run_changed_is_carried_too(tune):
    first = tune(saved("granitemoe"), "train.freeze=[embedding, attention, experts, norm]")
    run = tune(saved("granitemoe"), LORA, f"run.init_from={first}", "train.freeze=[]")
    assert "model.layers.0.block_sparse_moe.router" in export_adapter(run).in_full
    assert_peft_computes(run, saved("granitemoe"))


def test_sft_and_then_dpo_export_as_one_adapter_on_the_original_base(tune):
    sft = tune(saved("mixtral"), LORA)
    dpo = tune(saved("mixtral"), f"run.init_from={sft}", *dpo_settings(pairs(16), pairs(4, 1)))
    exported = export_adapter(dpo)
    assert (exported.base, exported.in_full) == (str(saved("mixtral")), ())
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2
    assert_peft_computes(dpo, saved("mixtral"))
    assert (logits_of(moe_train.load_model(dpo)) != logits_of(moe_train.load_model(sft))).any()


def test_a_run_from_a_peft_folder_exports_on_its_base_with_its_ranks_and_scales(tune):
    peft_model(saved("qwen3_moe")).save_pretrained("theirs")
    run = tune("theirs")
    exported = export_adapter(run)
    assert (exported.base, exported.in_full) == (str(saved("qwen3_moe")), ())
    assert_peft_computes(run, saved("qwen3_moe"))


def test_a_peft_folder_is_merged_without_rounding_its_change_away(capsys):
    model = peft_model(saved("qwen3_moe", torch.bfloat16), size=1e-5)
    model.save_pretrained("theirs")
    exported = moe_train.export("theirs", "merged")
    assert (exported.dtype, exported.kept) == ("fp32", 1)
    expected = model.merge_and_unload().state_dict()
    assert_close(stock("merged").state_dict(), expected, 1e-6)
    assert "| LoRA | rank 2, merged |" in Path("merged/README.md").read_text()
    assert moe_train.export("theirs", "narrow", dtype="original").kept < 0.5
    assert_refused("theirs", "--format adapter takes a run", capsys)


def export_adapter(run):
    return moe_train.export(run, "out", format="adapter")


def peft_model(base, size=0.1):
    """An adapter of peft's own making, whose weights have different ranks and scales."""
    settings = peft.LoraConfig(
        r=2,
        lora_alpha=3,
        target_modules=["q_proj", "k_proj", "v_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        rank_pattern={"v_proj": 3, "down_proj": 1},
        alpha_pattern={"v_proj": 7},
    )
    torch.manual_seed(0)
    model = peft.get_peft_model(stock(base), settings)
    for name, factor in model.named_parameters():
        if "lora_B" in name:
            factor.data.normal_(std=size)
    return model


@pytest.mark.matrix
def test_the_auto_classes_find_the_base_model_without_moe_train(tune):
    run = tune(saved("granitemoe"), LORA, "train.unfreeze=[router]")
    moe_train.export(run, "out", format="adapter")
    subprocess.run([sys.executable, "-c", ELSEWHERE], check=True)
    for logits in torch.load("found.pt"):
        torch.testing.assert_close(logits, logits_of(moe_train.load_model(run)), rtol=0, atol=1e-4)


def test_an_adapter_names_the_commit_that_was_trained_on(tune, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (refs := tmp_path / "models--owner--name/refs").mkdir(parents=True)
    shutil.copytree(saved("llama"), refs.with_name("snapshots") / ("a" * 40))
    (refs / "main").write_text("a" * 40)
    run = tune("owner/name", LORA)
    (refs / "main").write_text("b" * 40)
    assert main(["export", str(run), "out", "--format", "adapter"]) == 0
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/name", "a" * 40)
    assert f"'owner/name', revision='{'a' * 40}'" in Path("out/README.md").read_text()


def assert_refused(run, message, capsys, status=2):
    assert main(["export", str(run), "out", "--format", "adapter"]) == status
    assert message in capsys.readouterr().err
    assert not [*Path().glob("out"), *Path().glob(".export*")]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((), "without train.lora.rank"),
        ((LORA, "model.moe.experts=2"), "was upcycled"),
        ((LORA, "train.unfreeze=[attention, mlp]"), "every weight that has an adapter also"),
    ],
)
def test_a_run_that_no_adapter_expresses_is_refused(overrides, message, tune, capsys):
    assert_refused(tune(saved("llama"), *overrides), message, capsys)


def test_a_model_from_scratch_has_no_base(finished_run, capsys):
    assert_refused(finished_run.dir, "trained from scratch", capsys)


def test_an_adapter_that_cannot_be_confirmed_is_not_kept(tune, monkeypatch, capsys):
    run, tensors = tune(shutil.copytree(saved("granitemoe"), "base"), LORA), adapter._tensors
    monkeypatch.setattr(
        adapter, "_tensors", lambda *a: {k: -v.abs() for k, v in tensors(*a).items()}
    )
    assert_refused(run, "logits differ", capsys, status=1)
    shutil.rmtree("base")
    assert_refused(run, "checked on its base model", capsys)
