"""`plan` on a model of which there is only a config. The hub's cache stands for the hub."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants

import moe_train
from moe_train import UserError
from moe_train.cli import main
from tests.support.families import saved

# Two of Mixtral-8x7B's layers.
EXPERTS, ATTENTION = 2 * 8 * 3 * 4096 * 14336, 2 * 2 * 4096 * (4096 + 1024)
ENDS, SMALL = 2 * 32000 * 4096, 2 * 8 * 4096 + 5 * 4096  # routers and norms
TOTAL = EXPERTS + ATTENTION + ENDS + SMALL
ADAPTERS = 2 * 16 * (8 * (2 * 4096 + 3 * 14336) + 2 * 2 * 4096 + 2 * (4096 + 1024))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (refs := tmp_path / "models--lab--moe-3.2B/refs").mkdir(parents=True)
    (refs / "main").write_text("a" * 40)
    snapshot = refs.with_name("snapshots") / ("a" * 40)
    transformers.MixtralConfig(num_hidden_layers=2, dtype="bfloat16").save_pretrained(snapshot)
    return snapshot


def weights(plan):
    return {name: m.fits["single"].memory.weights for name, m in plan.methods.items() if m.fits}


def test_a_hub_id_gives_the_bytes_of_each_way_to_fine_tune():
    plan = moe_train.plan("lab/moe-3.2B", gpu_memory=40, ranks=8)
    assert (plan.total_parameters, plan.dtype, plan.device) == (TOTAL, "bf16", "cuda")
    wide, matrices = 4 * (SMALL + ADAPTERS), EXPERTS + ATTENTION
    assert weights(plan) == pytest.approx(
        {
            "full": 4 * TOTAL,
            "lora": 2 * (matrices + ENDS) + wide,
            "qlora": 4.5 / 8 * matrices + 2 * ENDS + wide,
        }
    )
    full, lora, qlora = (method.fits for method in plan.methods.values())
    assert lora["ddp"].memory.optimizer == pytest.approx(8 * ADAPTERS)
    # With expert parallelism, each rank has one expert, and all else.
    assert qlora["zero2+ep8"].memory.weights == pytest.approx(
        4.5 / 8 * (EXPERTS / 8 + ATTENTION) + 2 * ENDS, rel=0.02
    )
    assert full.keys() == lora.keys() == qlora.keys() == plan.memory.keys()
    # 16 bytes for each of 3.2B parameters are 51 GB, and ZeRO-3 holds 6 and a few blocks of 3.
    verdicts = full["ddp"], full["zero3"], lora["single"], qlora["single"]
    assert [one.verdict for one in verdicts] == ["no", "fits", "fits", "fits"]


def test_a_quantised_folder_is_planned_as_it_would_be_held_without_its_library(folder, monkeypatch):
    int4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": int4}},
        "ignore": ["lm_head", "re:.*self_attn.*"],
    }
    config = transformers.MixtralConfig.from_pretrained(folder)
    config.quantization_config = settings
    config.save_pretrained("q")
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    held = weights(moe_train.plan(Path("q"), gpu_memory=80))
    # Half a byte for each weight, and a bf16 scale for every 32.
    lora = 4.5 / 8 * EXPERTS + 2 * (ATTENTION + ENDS) + 4 * (SMALL + ADAPTERS)
    assert (held["full"], held["lora"]) == pytest.approx((4 * TOTAL, lora))


@pytest.mark.parametrize(("share", "verdict"), [(0.79, "fits"), (0.81, "tight"), (1.01, "no")])
def test_the_verdict_leaves_a_fifth_for_error(share, verdict):
    needed = moe_train.plan(device="cuda").fits["ddp"].memory.total
    assert moe_train.plan(gpu_memory=needed / share / 1e9).fits["ddp"].verdict == verdict


def test_a_gpu_may_lower_an_auto_micro_batch_to_one_sequence():
    auto, one = (
        moe_train.plan(None, f"train.micro_batch_size={n}", device="cuda") for n in ("auto", 1)
    )
    assert auto.fits["ddp"] == (one.memory["ddp"], None)
    assert auto.memory["ddp"].total > one.memory["ddp"].total


def test_but_not_where_gradient_accumulation_would_take_more():
    plan = moe_train.plan("lab/moe-3.2B", "train.batch_size=4", device="cuda")
    assert plan.fits["zero1"].memory.gradients == 2 * TOTAL  # accumulated, they are in fp32


def test_cpu_ranks_share_the_machine():
    fits = moe_train.plan(ranks=4, host_memory=2).fits  # a process alone takes 0.6 GB
    assert (fits["single"].verdict, fits["zero3"].verdict) == ("fits", "no")


@pytest.mark.parametrize(
    "own",
    [
        ("train.lora={rank: 16, alpha: 4}", "model.quantize=nf4"),
        pytest.param(("train.freeze=[attention]",), marks=pytest.mark.matrix),
        pytest.param(("train.only_experts=[0]",), marks=pytest.mark.matrix),
    ],
)
def test_the_methods_do_not_depend_on_which_one_the_config_has(own):
    base = saved("mixtral", wide=True)
    theirs, plain = (moe_train.plan(base, *more).methods.values() for more in (own, ()))
    assert [method.fits for method in theirs] == [method.fits for method in plain]


def test_weights_that_are_here_decide_the_dtype():
    shutil.copytree(saved("mixtral"), "own")
    config = json.loads((path := Path("own/config.json")).read_text())
    path.write_text(json.dumps(config | {"dtype": "bfloat16"}))
    assert moe_train.plan("own").dtype == "fp32"


def test_the_command_prints_the_table_and_why_a_method_is_left_out(capsys):
    arguments = ["plan", str(saved("mixtral")), "train.lora.rank=2", "--gpu-memory", "80"]
    assert main(arguments) == 0
    out = capsys.readouterr().out
    assert re.search(
        r"Each way to fine-tune.*\n\nlayout +full +lora\nsingle( +0\.0\d+ fits){2}\n", out
    )
    assert "lora: train.lora.rank=2\nqlora is left out: model.quantize=nf4 needs widths" in out
    assert main([*arguments, "--json"]) == 0
    lora = json.loads(capsys.readouterr().out)["methods"]["lora"]
    assert lora["fits"]["zero3"]["verdict"] == "fits"


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("lab/absent", {}, "the hub did not give its config.json"),
        ("configs/absent.yaml", {}, "is neither a file nor a preset"),
        ("tinny", {}, "is neither a file nor a preset"),
        (None, {"gpu_memory": 0}, "above 0"),
        (None, {"gpu_memory": float("nan")}, "above 0"),
        (None, {"gpu_memory": 80, "device": "cpu"}, "the device not cpu"),
    ],
)
def test_mistakes_are_named(source, options, cause):
    with pytest.raises(UserError, match=cause):
        moe_train.plan(source, **options)
