"""Runs and commands whose frozen weights stay in their files."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import moe_train
from moe_train.errors import UserError
from moe_train.training.request import read_request
from tests.support.families import assert_same_logits, logits_of, saved
from tests.support.layouts import copy_until, sampled, train_on
from tests.support.offload import assert_same_bits, job
from tests.support.published import published

DISK = "model.offload=disk"
CASES = [
    *((name, "single") for name in ("fp8", "mxfp4", "bf16", "nf4", "unfused", "selected")),
    *((name, "ddp") for name in ("fp8", "nf4", "teacher")),
    *(("bf16", layout) for layout in ("zero0", "zero1", "zero2")),
    *((name, "zero2+ep2") for name in ("fp8", "mxfp4", "nf4")),
]


@pytest.mark.parametrize(
    ("name", "layout"), sampled(CASES, [("mxfp4", "single"), ("nf4", "zero2+ep2")])
)
def test_offload_changes_no_bit(name, layout, tuning):
    overrides = *tuning, *job(name)
    expected = train_on(layout, 2, None, *overrides, "model.offload=none", "run.dir=held")
    assert_same_bits(train_on(layout, 2, None, *overrides, DISK, "run.dir=lent"), expected)


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["fp8", "selected"])
def test_deepspeed_in_16_bits_changes_no_bit(name, tuning):
    overrides = *tuning, *job(name), "train.precision=bf16"
    expected = train_on("zero2", 2, None, *overrides, "model.offload=none", "run.dir=held")
    assert_same_bits(train_on("zero2", 2, None, *overrides, DISK, "run.dir=lent"), expected)


@pytest.mark.parametrize("name", sampled([("fp8",), ("nf4",)], [("fp8",)]))
def test_a_resume_may_change_the_offload_and_the_summary_names_it(name, tuning, capsys):
    whole = train_on("single", 1, None, *tuning, *job(name), "checkpoint.every=1")
    assert "are read from the disk" not in " ".join(capsys.readouterr().out.split())
    resumed = train_on("single", 1, copy_until(whole, 1), DISK)
    assert "are read from the disk" in " ".join(capsys.readouterr().out.split())
    assert_same_bits(resumed, whole)


def test_generate_eval_and_load_model_give_the_same_from_the_disk(corpus_file):
    folder = published("fp8")
    Path("text.jsonl").write_text("".join(Path(corpus_file).read_text().splitlines(True)[:2]))

    def results(offload):
        text = moe_train.generate(folder, "a", max_new_tokens=4, offload=offload)
        return text, moe_train.evaluate(folder, "text.jsonl", offload=offload)

    assert results("disk") == results("none")
    lent = moe_train.load_model(folder, offload="disk")
    assert not lent.model.layers[0].mlp.experts.down_proj.numel()
    assert_same_logits(lent, moe_train.load_model(folder), 0)
    lent.save_pretrained("saved")
    assert_same_logits(
        moe_train.load_model("saved", dtype="fp32"),
        moe_train.load_model(folder, dtype="fp32"),
        1e-4,
    )


def test_a_lent_model_outlives_its_files_but_refuses_ones_that_are_overwritten():
    deleted, overwritten = (shutil.copytree(saved("mixtral"), name) for name in "ab")
    models = [moe_train.load_model(folder, offload="disk") for folder in (deleted, overwritten)]
    copied = moe_train.load_model(overwritten)
    expected = logits_of(copied)

    shutil.rmtree(deleted)
    for path in Path(overwritten).glob("*.safetensors"):
        os.truncate(path, 0)

    torch.testing.assert_close(logits_of(models[0]), expected)
    assert logits_of(copied).equal(expected)
    with pytest.raises(UserError, match="has been overwritten"):
        logits_of(models[1])


@pytest.mark.parametrize(
    ("layout", "overrides", "message"),
    [
        ("zero3", ["train.lora.rank=2"], "cannot go with ZeRO-3.*use DDP"),
        ("fsdp", ["train.lora.rank=2"], "cannot go with FSDP2"),
        ("ddp", [], "this run has none; fine-tune with train.lora.rank"),
    ],
)
def test_what_cannot_be_offloaded_is_refused_by_the_config(layout, overrides, message):
    request = read_request(None, ["model.pretrained=any/model", DISK, *overrides])
    with pytest.raises(UserError, match=message):
        request.on_layout(layout, 2).workload()


def test_host_memory_is_refused_without_a_gpu(tuning):
    with pytest.raises(UserError, match=r"beside a GPU.*choose `disk`"):
        moe_train.train(None, *tuning, *job("bf16"), "model.offload=cpu")
    assert not Path("runs").exists()
    with pytest.raises(UserError, match="beside a GPU"):
        moe_train.generate(saved("mixtral"), offload="cpu")
