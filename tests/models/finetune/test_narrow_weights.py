"""Frozen weights in their stored dtype, or quantised."""

import json
import shutil

import pytest
import torch
import yaml
from bitsandbytes import functional as bnb

import moe_train
from moe_train.cli import main
from moe_train.loading.opening import open_run, open_source
from moe_train.loading.transformers_source import TransformersSource
from moe_train.training import precision
from tests.support.families import MOE, OTHERS, UPCYCLED, assert_same_logits, saved, stock
from tests.support.layouts import assert_same_run, sampled
from tests.support.runs import series

FAMILIES = [(family,) for family in MOE | UPCYCLED | OTHERS]
SGD = "optim={name: sgd, lr: 0.3}"  # Adam magnifies how each matmul orders its sums


@pytest.fixture
def lora(tuning):
    return *tuning, "train={lora: {rank: 2}, precision: fp32, steps: 3}", "optim.lr=0.01"


def frozen_dtypes(run):
    manifest = open_run(run).checkpoint.manifest
    held = {
        key: entry.dtype
        for key, entry in manifest.tensors.items()
        if "frozen" in entry.slices[0].file
    }
    return {
        name.removesuffix(".weight").replace("/", ".").split(".")[-1]: getattr(torch, dtype)
        for name, dtype in (held | manifest.unchanged).items()
    }


@pytest.mark.parametrize("family", sampled(FAMILIES, [("qwen3_moe",), ("gpt_oss",), ("gemma2",)]))
def test_holding_them_in_16_bits_changes_nothing_in_fp32(family, lora):
    own = f"model.pretrained={saved(family, torch.bfloat16)}", *lora, "log.sample_tokens=2"
    own += (SGD,)
    narrow, wide = (moe_train.train(None, *own, *more).dir for more in ([], ["model.dtype=fp32"]))
    assert (torch.bfloat16 in frozen_dtypes(narrow).values()) or family == "gpt2"
    assert set(frozen_dtypes(wide).values()) == {torch.float32}
    assert_same_run(narrow, wide)


@pytest.mark.parametrize("form", ["nf4", "int8"])
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_a_quantised_run_is_one_on_the_weights_that_bitsandbytes_rounds_to(family, form, lora):
    source = saved(family, torch.bfloat16, wide=True)
    model, copy = stock(source), shutil.copytree(source, "rounded")
    for name, weight in model.model.layers.named_parameters():
        if (weight.ndim > 1 and "proj" in name and "bias" not in name) or "expert_gate" in name:
            rows = weight.data.flatten(0, -2)
            if form == "nf4":
                rows[:] = bnb.dequantize_4bit(*bnb.quantize_4bit(rows, quant_type="nf4"))
            else:
                rows[:] = bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(rows)[:2])
    model.save_pretrained(copy, max_shard_size="20KB")

    lora += (SGD,)
    run = moe_train.train(None, f"model.pretrained={source}", *lora, f"model.quantize={form}").dir
    held = open_source(run)
    assert all(held.read(name).equal(weight) for name, weight in model.named_parameters())
    assert_same_run(run, moe_train.train(None, f"model.pretrained={copy}", *lora).dir)
    dtypes, packed = frozen_dtypes(run), torch.uint8 if form == "nf4" else torch.int8
    assert [dtypes[name] for name in ("gate_up_proj", "q_proj", "lm_head", "norm")] == [
        *(packed, packed),
        *(torch.bfloat16, torch.float32),
    ]


def test_a_run_that_changed_its_weights_is_not_rounded_by_the_next(tuning, lora):
    source = f"model.pretrained={saved('mixtral', torch.bfloat16)}"
    first = moe_train.train(None, source, *tuning, "train.precision=fp32").dir
    second = moe_train.train(None, f"run.init_from={first}", *lora, "optim.lr=0").dir
    assert_same_logits(moe_train.load_model(second), moe_train.load_model(first), 0)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.quantize=nf4", "train.lora.rank=2"], "is [16, 16]; use int8"),
        (["model.quantize=int8"], "no frozen matrix to quantise; set train.lora.rank"),
    ],
)
def test_what_cannot_be_quantised_exits_2(overrides, cause, tuning, capsys):
    assert main(["train", f"model.pretrained={saved('mixtral')}", *tuning, *overrides]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stored", "is_fast", "expected"),
    [
        (torch.bfloat16, True, "bf16"),
        (torch.bfloat16, False, "fp32"),
        (torch.float32, True, "fp32"),
    ],
)
def test_auto_is_bf16_for_a_16_bit_model_on_a_cpu_that_has_it(
    stored, is_fast, expected, lora, monkeypatch
):
    monkeypatch.setattr(precision, "multiplies_bf16", lambda: is_fast)
    own = f"model.pretrained={saved('olmoe', stored)}", *lora
    auto, exact = (moe_train.train(None, *own, f"train.precision={p}") for p in ("auto", "fp32"))
    assert moe_train.load_config(auto.dir / "config.yaml").train.precision == expected
    assert auto.metrics["val/loss"] == pytest.approx(exact.metrics["val/loss"], rel=0.01)


def test_a_run_from_before_dtypes_were_recorded_resumes_in_fp32(lora, monkeypatch):
    monkeypatch.setattr(precision, "multiplies_bf16", lambda: True)
    own = f"model.pretrained={saved('olmoe', torch.bfloat16)}", *lora, "train.precision=auto"
    own += ("checkpoint.every=2",)
    with monkeypatch.context() as earlier:
        earlier.setattr(TransformersSource, "dtype", lambda _: None)
        earlier.setattr(TransformersSource, "stored_dtype", lambda *_: torch.float32)
        run = moe_train.train(None, *own).dir
    losses = series(run, "train/loss")
    shutil.rmtree(run / "checkpoints/step-000003")
    status = json.loads((run / "status.json").read_text())
    (run / "status.json").write_text(json.dumps(status | {"outcome": "failed"}))

    moe_train.train(None, *own, f"run.dir={run}")
    assert series(run, "train/loss") == losses
    assert yaml.safe_load((run / "config.yaml").read_text())["train"]["precision"] == "fp32"
