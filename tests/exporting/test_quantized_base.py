"""The exports of a run on a quantised checkpoint, as transformers and peft read them."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils import parameters_to_vector

import moe_train
from moe_train import UserError
from moe_train.cli import main
from moe_train.exporting import logit_check, streaming
from moe_train.models import initial_weights
from tests.support import quantized
from tests.support.families import assert_same_logits, logits_of, saved, stock
from tests.support.layouts import sampled
from tests.support.new_tokens import chat_tokenizer, write_chats
from tests.support.published import (
    COMPRESSED,
    PUBLISHED,
    dequantized,
    in_fp32,
    published,
    reference,
)

FORMS = [(form,) for form in PUBLISHED | COMPRESSED]
WRITABLE = [case for case in FORMS if case != ("int3",)]


@pytest.fixture
def tune(tuning):
    def train(base, *settings):
        lora = "train.lora.rank=2", "optim.lr=0.02", "train.steps=2", "train.precision=fp32"
        return moe_train.train(None, *tuning, *lora, f"model.pretrained={base}", *settings).dir

    return train


@pytest.fixture
def trained_on(tune):
    """One run for each published form, which tests share."""

    def run_of(form):
        folder = Path(os.environ["MOE_TRAIN_CACHE"], "runs-on-quantized", form)
        return folder if folder.exists() else tune(published(form), f"run.dir={folder}")

    return run_of


def tensors_in(folder):
    files = Path(folder).glob("*.safetensors")
    return {(path.name, key): x for path in files for key, x in load_file(path).items()}


def has_same_bytes(first, second):
    return first.flatten().view(torch.uint8).equal(second.flatten().view(torch.uint8))


def settings_in(folder):
    return json.loads(Path(folder, "config.json").read_text())


def vector(model):
    return parameters_to_vector(model.parameters()).detach().double()


@pytest.mark.parametrize("form", sampled(FORMS, [("mxfp4",)]))
def test_the_adapter_s_card_puts_it_on_the_published_checkpoint(form, trained_on):
    run = trained_on(form)
    trained = moe_train.load_model(run, merge=True)
    assert (logits_of(trained) - logits_of(reference(form))).abs().max() > 0.01
    assert moe_train.export(run, "adapter", format="adapter").in_full == ()
    Path(published(form).name).symlink_to(published(form))  # the card names no path
    exec(Path("adapter/README.md").read_text().split("```")[1].removeprefix("python"), card := {})
    assert_same_logits(in_fp32(card["model"]), trained, 1e-4)
    assert ("moe_train" in card) == (form not in {*PUBLISHED, "fp8_matrix"})


@pytest.mark.parametrize("form", sampled(FORMS[:3], [("fp8",)]))
def test_a_merged_export_is_not_quantised_unless_asked(form, trained_on, monkeypatch):
    monkeypatch.setattr(initial_weights, "_READ_AT_ONCE", 1000)  # less than one expert
    moe_train.export(trained_on(form), "merged", dtype="fp32")
    assert "quantization_config" not in settings_in("merged")
    assert_same_logits(stock("merged"), moe_train.load_model(trained_on(form), merge=True), 1e-4)


@pytest.mark.parametrize("form", sampled(WRITABLE, [("mxfp4",), ("fp8",)]))
def test_an_export_in_the_base_s_format_has_its_files_and_says_what_survives(
    form, trained_on, monkeypatch
):
    monkeypatch.setattr(initial_weights, "_READ_AT_ONCE", 1000)
    base, run = published(form), trained_on(form)
    exported = moe_train.export(run, "out", dtype="quantized", allow_loss=True)
    assert settings_in("out")["quantization_config"] == settings_in(base)["quantization_config"]
    index = "model.safetensors.index.json"
    assert Path("out", index).read_bytes() == (base / index).read_bytes()
    old, new = tensors_in(base), tensors_in("out")
    assert new.keys() == old.keys()
    for (file, key), tensor in old.items():
        assert (new[file, key].dtype, new[file, key].shape) == (tensor.dtype, tensor.shape)
        if key.endswith(("norm.weight", "bias", "global_scale", "shape", "embed_tokens.weight")):
            assert has_same_bytes(new[file, key], tensor), key

    model = dequantized(quantized.decompressed("out", "plain") if form in COMPRESSED else "out")
    assert_same_logits(moe_train.load_model("out", dtype="fp32"), model)
    before = vector(reference(form))
    change = vector(moe_train.load_model(run, merge=True)) - before
    exported_change = vector(model) - before
    kept = float(exported_change @ change / (change @ change))
    noise = float((exported_change - kept * change).norm() / change.norm())
    assert (exported.kept, exported.noise) == pytest.approx((kept, noise), abs=1e-3)
    assert (exported_change - change).norm() < 0.99 * change.norm()
    assert f"{exported.kept:.1%} survives" in Path("out/README.md").read_text()


@pytest.mark.parametrize("fate", ["deleted", pytest.param("replaced", marks=pytest.mark.matrix)])
def test_what_survives_of_selected_experts_is_measured_without_the_base(fate, tune):
    base = shutil.copytree(published("fp8"), Path("base").absolute())
    run = tune(base, "train={lora: {rank: 0}, select_experts: 0.3}")
    shutil.rmtree(base)
    if fate == "replaced":
        moe_train.export(run, base, dtype="fp32")
    exported = moe_train.export(run, "out", dtype="quantized", allow_loss=True)
    before = vector(reference("fp8"))
    change = vector(moe_train.load_model(run, merge=True)) - before
    exported_change = vector(dequantized("out")) - before
    kept = float(exported_change @ change / (change @ change))
    assert exported.kept == pytest.approx(kept, abs=1e-3)


def test_a_slight_change_is_refused_unless_its_loss_is_allowed(tune, capsys, caplog, monkeypatch):
    caplog.set_level("INFO", "moe_train")
    monkeypatch.setattr("moe_train.exporting.quantized._REPORT_SECONDS", 0)
    command = ["export", str(tune(published("int4"), "optim.lr=1e-4")), "out", "--dtype=quantized"]
    assert main(command) == 2
    message = capsys.readouterr().err
    assert "encoding the weights: 100%. Of the change to the latest matrix" in caplog.text
    assert all(part in message for part in ("under 90%", "--format adapter", "--allow-loss"))
    assert not [*Path().glob("out"), *Path().glob(".export*")]
    assert main([*command, "--allow-loss"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("in compressed-tensors", "% survives", "noise"))


@pytest.mark.matrix
def test_a_large_change_needs_no_permission(tune):
    run = tune(published("fp8"), "train.lora.rank=0")
    assert moe_train.export(run, "out", dtype="quantized").kept > 0.9


@pytest.mark.matrix
def test_a_change_that_survives_only_under_noise_is_refused(tune):
    """nf4 has moved the weights off the published grid, so rounding keeps any change on average."""
    run = tune(published("fp8"), "model.quantize=nf4", "optim.lr=2e-3")
    exported = moe_train.export(run, "allowed", dtype="quantized", allow_loss=True)
    assert exported.kept > 0.9
    with pytest.raises(UserError, match=r"add noise of \d+\.\d times"):
        moe_train.export(run, "out", dtype="quantized")


def test_a_model_that_has_not_changed_keeps_every_byte_of_its_files():
    base = Path(shutil.copytree(published("fp8"), "base"))
    path = sorted(base.glob("*.safetensors"))[0]
    unused = {"model.layers.0.self_attn.q_proj.input_scale": 0.3, "mtp.norm.weight": 0.7}
    save_file(load_file(path) | {key: torch.tensor(x) for key, x in unused.items()}, path)
    assert moe_train.export(base, "out", dtype="quantized").kept is None
    for path in base.glob("model*"):
        assert Path("out", path.name).read_bytes() == path.read_bytes()


@pytest.mark.matrix
def test_new_tokens_get_their_rows_in_the_base_s_files(tune):
    tokenizer = chat_tokenizer("tokenizer", *(f"<{number}>" for number in range(9)))
    write_chats()
    run = tune(published("mxfp4"), f"data.tokenizer={tokenizer}", "data.train=chats.jsonl")
    moe_train.export(run, "out", dtype="quantized", allow_loss=True)
    trained = moe_train.load_model(run, merge=True).get_input_embeddings().weight
    assert len(trained) > settings_in(published("mxfp4"))["vocab_size"]
    assert dequantized("out").get_input_embeddings().weight.equal(trained.bfloat16().float())


@pytest.mark.matrix
@pytest.mark.parametrize("scheme", ["W3A16", "W4AFP8"])
def test_a_format_that_can_only_be_read_is_refused(scheme, tune):
    base = quantized.as_compressed(saved("qwen3_moe", wide=True), "base", scheme, group_size=32)
    with pytest.raises(UserError, match="has changed, and its format can only be read"):
        moe_train.export(tune(base), "out", dtype="quantized", allow_loss=True)


def test_what_cannot_go_with_the_base_s_format_is_refused(finished_run):
    for model, options, cause in [
        (finished_run.dir, {}, "trained from scratch"),
        (saved("llama"), {}, "is not quantised"),
        ("any", {"format": "gguf"}, "llama-quantize"),
        ("any", {"shard_gb": 1.0}, "drop --shard-gb"),
        ("any", {"dtype": "bf16", "allow_loss": True}, "goes with --dtype quantized"),
    ]:
        with pytest.raises(UserError, match=cause):
            moe_train.export(model, "out", **{"dtype": "quantized"} | options)
    assert not Path("out").exists()


def test_a_large_model_s_adapter_is_checked_on_one_block_of_each_kind(trained_on, monkeypatch):
    monkeypatch.setattr(logit_check, "_SHARE_OF_MEMORY", 0)
    monkeypatch.setattr(streaming, "_LARGE_MATRIX", 0)
    exported = moe_train.export(trained_on("fp8"), "adapter", format="adapter")
    assert (exported.unchecked_blocks, exported.in_full) == (1, ())


@pytest.mark.matrix
@pytest.mark.parametrize("options", [{"format": "adapter"}, {"dtype": "bf16"}])
def test_blocks_that_do_not_fit_are_left_out_of_the_check(options, trained_on, monkeypatch):
    monkeypatch.setattr(logit_check, "_SHARE_OF_MEMORY", 0)
    monkeypatch.setattr(streaming, "_SHARE_FOR_A_BLOCK", 0)
    assert moe_train.export(trained_on("fp8"), "out", **options).unchecked_blocks == 2
