"""Runs with multi-token prediction heads: their defaults, checkpoints and exports."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_train
from moe_train.config.loader import load_config
from moe_train.errors import UserError
from moe_train.loading.opening import open_run
from moe_train.models.mtp.heads import is_of_heads
from tests.families import tiny
from tests.support import quantized
from tests.support.families import assert_same_logits, saved, stock
from tests.support.layouts import copy_until
from tests.support.mtp import accepted_share, checkpoint, for_drafting, head_tensors, run_heads
from tests.support.runs import repeatable_lines, series
from tests.support.text import documents

LORA = "train.lora.rank=2"


def tune(tuning, *overrides, folder=None):
    pretrained = f"model.pretrained={folder or checkpoint()}"
    return moe_train.train(None, *tuning, pretrained, "train.steps=2", "optim.lr=0.01", *overrides)


def test_heads_change_nothing_in_the_description_of_the_data(quick):
    with_heads = moe_train.describe_data(None, *quick, "model.mtp=1")
    assert with_heads.sources == moe_train.describe_data(None, *quick).sources


def changed_keys(before, after):
    assert before.keys() == after.keys()
    return {key for key in before if not before[key].equal(after[key])}


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3"])
def test_a_fine_tune_trains_its_models_head_and_exports_it_under_the_same_keys(family, tuning):
    run = tune(tuning, folder=checkpoint(family))
    assert load_config(run.dir).model.mtp == 1
    assert list(series(run.dir, "train/mtp_loss")) == [1, 2]
    assert list(series(run.dir, "moe/layer_2/max_load")) == [1, 2]
    moe_train.export(run.dir, "out")
    before, after = head_tensors(checkpoint(family)), head_tensors("out")
    assert {key for key in before if "bias" not in key} == changed_keys(before, after)
    if family == "deepseek_v3":
        assert after["model.layers.2.shared_head.head.weight"].equal(stock("out").lm_head.weight)
    assert_same_logits(stock("out"), moe_train.load_model(run.dir))


def test_the_training_and_validation_losses_stay_those_of_the_next_token(tuning):
    with_head, without = tune(tuning), tune(tuning, "model.mtp=0")
    for name, step in (("val/loss", 0), ("train/loss", 1)):
        assert series(with_head.dir, name)[step] == pytest.approx(series(without.dir, name)[step])
    assert moe_train.evaluate(with_head.dir)["val/loss"] == pytest.approx(
        series(with_head.dir, "val/loss")[2]
    )
    moe_train.export(without.dir, "out")
    assert not changed_keys(head_tensors(checkpoint()), head_tensors("out"))


def test_lora_adapts_a_models_own_head_and_trains_a_new_one_in_full(tuning, caplog):
    run = tune(tuning, LORA, "model.mtp=2", "checkpoint.every=1")
    first, second = map(run_heads, sorted(run.dir.glob("checkpoints/step-*")))
    changed = {name for name in changed_keys(first, second) if ".routing." not in name}
    assert all(".lora_" in name for name in changed if ".layers.2." in name)
    assert not any(".lora_" in name for name in first if ".layers.3." in name)
    assert "mtp_heads.layers.3.enorm.weight" in changed

    moe_train.export(run.dir, "out")
    before, after = head_tensors(checkpoint()), head_tensors("out")
    assert not after["mtp.fc.weight"].equal(before["mtp.fc.weight"])
    assert after["mtp.norm.weight"].equal(before["mtp.norm.weight"])
    moe_train.export(run.dir, "adapter", format="adapter")
    assert "--format hf exports them too" in caplog.text
    again = tune(tuning, folder="adapter")
    assert any(".lora_A" in name for name in run_heads(again.dir))


def test_a_new_head_can_be_trained_alone_on_a_frozen_model(tuning):
    folder = checkpoint(has_head=False)
    frozen = "train.freeze=[embedding, attention, router, experts, norm, output, other]"
    run = tune(tuning, frozen, "model.mtp=1", "train.steps=4", folder=folder)
    losses = series(run.dir, "val/mtp_loss")
    assert losses[4] < losses[0] - 0.05
    assert_same_logits(moe_train.load_model(run.dir), stock(folder))


def test_a_multimodal_models_head_is_trained_though_its_experts_are_stored_apart(tuning):
    """As in Qwen3.5's files. Only the class of the text model alone loads such a head."""
    path = shutil.copytree(tiny.saved("qwen3_5_moe"), Path("base")) / "model.safetensors"
    width = json.loads(Path("base/config.json").read_text())["text_config"]["hidden_size"]
    tensors = load_file(path)
    block = next(key for key in tensors if "language_model" in key and "self_attn" in key)
    block = block.partition("self_attn")[0]
    head = {
        key.replace(block, "mtp.layers.0."): x.clone() for key, x in tensors.items() if block in key
    }
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = torch.zeros(width)
    head["mtp.fc.weight"] = torch.eye(width, 2 * width)
    assert "mtp.layers.0.mlp.experts.0.up_proj.weight" in head
    save_file(tensors | head, path, {"format": "pt"})

    moe_train.export(tune(tuning, "train.steps=1", folder="base").dir, "out")
    assert "mtp.layers.0.mlp.experts.0.up_proj.weight" in changed_keys(head, head_tensors("out"))
    options = {"input_ids": torch.tensor([[1, 2, 3]]), "max_new_tokens": 4, "do_sample": False}
    model = stock("out")
    assert model.generate(**options, use_mtp=True).equal(model.generate(**options))


@pytest.mark.parametrize(("family", "norm"), [("qwen3_next", 0), ("deepseek_v3", 1)])
def test_a_new_head_starts_as_its_familys_blocks_do(family, norm, tuning):
    folder = checkpoint(family, has_head=False)
    heads = run_heads(tune(tuning, "model.mtp=1", "optim.lr=1e-12", folder=folder).dir)
    norms = torch.cat([tensor for name, tensor in heads.items() if name.endswith("norm.weight")])
    assert (norms - norm).abs().max() < 1e-9  # Qwen's norms add 1 to their weights
    assert heads["mtp_heads.layers.2.eh_proj.weight"].std() == pytest.approx(0.02, rel=0.15)


def test_a_quantised_head_stays_in_its_format(tuning):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "intermediate_size": 64}
    folder = quantized.as_fp8(checkpoint("deepseek_v3", **sizes), Path("fp8").absolute())
    run = tune(tuning, LORA, "train.precision=fp32", folder=folder)
    assert (
        open_run(run.dir)
        .with_heads()
        .encoding("mtp_heads.layers.2.mtp_block.mlp.experts.down_proj")
    )
    moe_train.export(run.dir, "out", dtype="quantized", allow_loss=True)
    changed = changed_keys(
        *({k: x.float() for k, x in head_tensors(f).items()} for f in (folder, "out"))
    )
    assert "model.layers.2.mlp.experts.0.down_proj.weight" in changed


@pytest.mark.parametrize("job", ["scratch", "full", "lora"])
def test_a_resume_is_exact(job, quick, tuning):
    pretrained = *tuning, f"model.pretrained={checkpoint()}"
    overrides = {"scratch": quick, "full": pretrained, "lora": (*pretrained, LORA)}[job]
    run = moe_train.train(None, *overrides, "model.mtp=2", "train.steps=4", "checkpoint.every=2")
    resumed = moe_train.train(copy_until(run.dir, 2))
    assert repeatable_lines(resumed.dir) == repeatable_lines(run.dir)
    assert not changed_keys(run_heads(run.dir), run_heads(resumed.dir))


def test_a_run_that_was_stored_without_the_key_goes_on_without_heads(tuning):
    run = tune(tuning, "model.mtp=0", "checkpoint.every=1")
    config = copy_until(run.dir, 1)
    assert "  mtp: 0\n" in config.read_text()
    config.write_text(config.read_text().replace("  mtp: 0\n", ""))
    assert repeatable_lines(moe_train.train(config).dir) == repeatable_lines(run.dir)
    with pytest.raises(UserError, match=r"model\.mtp is 1, but the checkpoint"):
        moe_train.train(config, "model.mtp=1")


def test_a_later_run_takes_the_heads_of_its_parent_or_else_of_the_pretrained_model(tuning, caplog):
    idle = *tuning, "train.steps=1", "optim.lr=1e-12"
    parent = tune(tuning)
    child = moe_train.train(None, *idle, f"run.init_from={parent.dir}")
    name = "mtp_heads.layers.2.eh_proj.weight"
    torch.testing.assert_close(run_heads(child.dir)[name], run_heads(parent.dir)[name])

    with pytest.raises(UserError, match="has trained MTP heads, which this run cannot train"):
        moe_train.train(None, *idle, f"run.init_from={parent.dir}", "train.only_experts=[0]")
    headless = moe_train.train(None, *idle, f"run.init_from={parent.dir}", "model.mtp=0")
    assert "leave out heads" in caplog.text
    assert not any(map(is_of_heads, open_run(headless.dir).with_heads().names))
    last = moe_train.train(None, *idle, f"run.init_from={headless.dir}", "model.mtp=1")
    published = head_tensors(checkpoint())["mtp.fc.weight"]
    torch.testing.assert_close(run_heads(last.dir)[name], published)


def test_an_average_has_the_mean_of_the_heads(tuning):
    run = tune(tuning, "checkpoint.every=1")
    steps = sorted(run.dir.glob("checkpoints/step-*"))
    first, second = (run_heads(step)["mtp_heads.layers.2.eh_proj.weight"] for step in steps)
    moe_train.export(moe_train.average(*steps, out="mean"), "out")
    torch.testing.assert_close(head_tensors("out")["mtp.fc.weight"], (first + second) / 2)


def test_the_selection_bias_of_a_head_is_moved_and_exported(tuning):
    run = tune(tuning, "balance.bias_rate=0.5", "train.steps=1", folder=checkpoint("deepseek_v3"))
    moe_train.export(run.dir, "out")
    key = "model.layers.2.mlp.gate.e_score_correction_bias"
    assert (
        head_tensors("out")[key] - head_tensors(checkpoint("deepseek_v3"))[key]
    ).abs().max() > 0.4


def test_a_run_with_heads_has_its_diagnostics_sample_and_report(quick, capsys):
    records = "log={diag_steps: 1, sample_tokens: 4, report: true}", "dynamics.enabled=true"
    run = moe_train.train(None, *quick, *records, "model.mtp=1", "checkpoint.every=2")
    assert "MTP loss" in capsys.readouterr().out
    assert (run.dir / "report.html").exists()


def test_transformers_accepts_more_drafts_after_training(tuning):
    folder = checkpoint(hidden_size=64, initializer_range=0.02)
    settings = "train={steps: 120, batch_size: 8}", "optim.lr=0.01", "log.every=60"
    moe_train.export(tune(tuning, *settings, folder=folder).dir, "out")
    prompts = [list(text.encode()[:12]) for text in documents(4, seed=1)]
    after = accepted_share(stock("out"), prompts)

    # The same model, with the head that it began with.
    path = shutil.copytree("out", Path("stale")) / "model.safetensors"
    save_file(load_file(path) | head_tensors(folder), path, {"format": "pt"})
    stale = accepted_share(stock("stale"), prompts)
    before = accepted_share(for_drafting(stock(folder)), prompts)
    assert max(before, stale) < 0.3
    assert after > 0.7


def test_a_plan_counts_the_heads(tuning):
    pretrained = f"model.pretrained={checkpoint()}"
    with_head, without = (
        moe_train.plan(None, *tuning, pretrained, *x) for x in ([], ["model.mtp=0"])
    )
    size = sum(tensor.numel() for tensor in head_tensors(checkpoint()).values())
    assert with_head.total_parameters - without.total_parameters == size
    assert with_head.memory["ddp"].total - without.memory["ddp"].total > 16 * size


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["objective.name=masked"], "cannot go with objective.name=masked"),
        (["model.paths.enabled=true"], "is for a plain model of text"),
        (["model.moe.router=hash"], "no class of transformers could load them, with the hash"),
        (["model.mtp=0", "objective.mtp_weight=0.3"], "mtp_weight has no effect without model.mtp"),
    ],
)
def test_settings_that_cannot_take_heads_are_refused(overrides, message, quick):
    with pytest.raises(UserError, match=message):
        moe_train.train(None, *quick, "model.mtp=1", *overrides)


@pytest.mark.parametrize(
    ("family", "message"),
    [("gpt2", "transformers cannot build them"), ("gemma2", "logits are more than a matmul")],
)
def test_families_that_cannot_take_heads_are_refused(family, message, tuning):
    with pytest.raises(UserError, match=f"cannot take model.mtp=1 heads: .*{message}"):
        tune(tuning, "model.mtp=1", folder=saved(family))


def test_a_head_that_lacks_a_part_is_carried_by_default_and_refused_if_asked_for(tuning, caplog):
    path = shutil.copytree(checkpoint(), Path("broken")) / "model.safetensors"
    tensors = load_file(path)
    del tensors["mtp.norm.weight"]
    save_file(tensors, path, {"format": "pt"})
    assert load_config(tune(tuning, folder="broken").dir).model.mtp == 0
    assert "stay as they are" in caplog.text
    with pytest.raises(UserError, match="a head that transformers cannot load"):
        tune(tuning, "model.mtp=1", folder="broken")


def test_other_objectives_leave_a_head_as_it_is(tuning):
    run = tune(tuning, f"objective={{name: distill, teacher: {checkpoint()}}}")
    moe_train.export(run.dir, "out")
    assert not changed_keys(head_tensors(checkpoint()), head_tensors("out"))
    assert "mtp_heads" not in json.loads(Path("out/config.json").read_text())
