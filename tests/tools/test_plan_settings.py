"""The setting that `plan` finds, and the command that it prints first."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import moe_train
from moe_train.cli import main
from tests.support.families import saved
from tests.support.layouts import sampled
from tests.support.ports import reserved_port
from tests.support.runs import REPOSITORY, status_of

QWEN3_30B = {
    **{"vocab_size": 151_936, "hidden_size": 2048, "num_hidden_layers": 48, "dtype": "bfloat16"},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
LAYER_EXPERTS = 128 * 3 * 2048 * 768
LORA = "train.lora.rank=8"
CHECKPOINTING = "train.activation_checkpointing"


def qwen3(**changes):
    """Return a folder that has only the config."""
    transformers.Qwen3MoeConfig(**QWEN3_30B | changes).save_pretrained("qwen")
    return "qwen"


def four_layers(**changes):
    """Their experts take 4.8 GB, the other weights 0.2 GB, and rank 8 on all of them 0.4 GB."""
    return qwen3(num_hidden_layers=4, vocab_size=4096, **changes)


def command_in(out):
    return shlex.split(out.splitlines()[2])


def changes_of(setting):
    return [" ".join(change.arguments) for change in setting.changes]


@pytest.mark.parametrize(
    ("published", "expert_bytes"),
    sampled([(None, 2), ("fp8", 1)], [("fp8", 1)]),
)
def test_qwen3_30b_fits_a_12_gb_gpu(published, expert_bytes):
    model = qwen3(quantization_config=FP8) if published else qwen3()
    plan = moe_train.plan(model, LORA, "data.seq_len=1024", gpu_memory=12)
    setting = plan.setting
    assert plan.total_parameters > 30e9
    assert setting.memory.total <= 0.9 * 12e9
    assert "model.offload=cpu" in changes_of(setting)
    assert not re.search("quantize|targets", plan.command)
    layer = expert_bytes * LAYER_EXPERTS  # FP8 has 3% more, for its scales
    assert setting.uses.device["the experts in use"] == pytest.approx(2 * layer, rel=0.05)
    assert setting.uses.host["frozen experts"] == pytest.approx(48 * layer, rel=0.05)
    assert sum(setting.uses.device.values()) == pytest.approx(setting.memory.total)
    assert sum(setting.uses.host.values()) == pytest.approx(setting.memory.host)


JOB = "data.train=a.jsonl", "train.batch_size=1"
NO_OFFLOAD = f"{LORA} model.offload=none"
SEARCHES = [  # what the user gives, and what `plan` adds
    (f"{LORA} --gpu-memory 8", ""),
    ("--gpu-memory 8", "train.lora.rank=16"),
    (f"{LORA} data.seq_len=8192 --gpu-memory 10.5", f"{CHECKPOINTING}=true"),
    (f"{LORA} --gpu-memory 5", "model.offload=cpu"),
    (f"{LORA} --gpu-memory 5 --host-memory 4", "model.offload=disk"),
    (f"{LORA} --device cpu --host-memory 5", "model.offload=disk"),
    (f"{NO_OFFLOAD} --gpu-memory 5", "model.quantize=int8"),
    (f"{NO_OFFLOAD} --gpu-memory 3.2", "model.quantize=nf4"),
    ("train.lora.rank=256 model.quantize=nf4 --gpu-memory 3", "train.lora.targets=[attention]"),
]


@pytest.mark.parametrize(("given", "added"), sampled(SEARCHES, SEARCHES[2::2]))
def test_it_changes_no_more_than_it_must(given, added, capsys):
    assert main(["plan", four_layers(), *JOB, *given.split()]) == 0
    overrides = given.partition("--")[0].split()
    expected = ["model.pretrained=qwen", *JOB, *overrides, *added.split()]
    assert command_in(capsys.readouterr().out) == ["moe-train", "train", *expected]


def test_a_hybrid_keeps_its_linear_attention_adapted_when_its_experts_are_left_out():
    sizes = QWEN3_30B | {"num_hidden_layers": 4, "vocab_size": 4096}
    transformers.Qwen3NextConfig(**sizes).save_pretrained("hybrid")
    given = *JOB, "train.lora.rank=256", "model.quantize=nf4"
    setting = moe_train.plan("hybrid", *given, gpu_memory=4).setting
    assert "train.lora.targets=[attention,other]" in changes_of(setting)


def test_a_users_value_is_replaced_in_the_open_and_a_key_that_is_set_is_not_advised(capsys):
    given = "data.seq_len=4096", "train.micro_batch_size=16", f"{CHECKPOINTING}=true"
    assert main(["plan", "tiny", *given, "--gpu-memory", "0.5"]) == 0
    verdict, _, command, _, change, *rest = capsys.readouterr().out.splitlines()
    assert verdict == "It fits on one GPU of 0.5 GB with the changes below:"
    assert re.fullmatch(
        rf"  moe-train train tiny \S+ {given[2]} train.micro_batch_size=\d", command
    )
    assert "(in place of train.micro_batch_size=16)" in change
    assert not re.search(f"{CHECKPOINTING}|ddp|fsdp|zero", "\n".join(rest))


def test_if_nothing_fits_it_says_by_how_much(capsys):
    arguments = "tiny", "model.hidden_size=2048", f"{CHECKPOINTING}=true", "--gpu-memory", "1"
    assert main(["plan", *arguments, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["command"], plan["setting"]["verdict"]) == (None, "no")
    assert {choice["layout"] for choice in plan["ranking"]} == {"single", "zero2_offload"}
    assert main(["plan", *arguments]) == 0
    out = capsys.readouterr().out
    excess = plan["setting"]["memory"]["total"] / 1e9 - 1
    assert out.startswith(
        f"Nothing fits one GPU of 1 GB. The closest setting is {excess:.1f} GB too"
    )
    assert "model.hidden_size (2048)" in out
    assert CHECKPOINTING not in out


def test_the_ranks_of_a_cpu_share_the_frozen_weights():
    plan = moe_train.plan(four_layers(), LORA, ranks=4, device="cpu", host_memory=64)
    memory = plan.memory["ddp"]
    assert memory.mapped == pytest.approx(2 * 4 * LAYER_EXPERTS, rel=0.05)
    assert memory.host == pytest.approx(4 * (memory.total - memory.mapped) + memory.mapped)
    assert plan.memory["fsdp"].mapped == 0


def test_a_large_vocabulary_counts_with_its_whole_embedding_and_its_tokenizer():
    def uses(vocabulary):
        model = qwen3(num_hidden_layers=1, vocab_size=vocabulary)
        return moe_train.plan(model, LORA, device="cpu", host_memory=64).setting.uses.device

    small = uses(1000)
    added = {name: size - small[name] for name, size in uses(201_000).items()}
    assert added["other frozen weights"] == 2 * 200_000 * 2048 * 2  # two matrices in bf16
    assert added["the process"] == pytest.approx(0.4e9, rel=0.2)  # as measured for gpt-oss's size


def test_a_refusal_names_the_setting_that_plan_finds(monkeypatch, tuning):
    monkeypatch.setattr("moe_train.memory.fitting.physical_memory", lambda: 8e9)
    monkeypatch.setattr("moe_train.training.out_of_memory.machine_memory", lambda: 8e9)
    settings = f"model.pretrained={four_layers()}", "model.dtype=bf16", *tuning
    assert changes_of(moe_train.plan(None, *settings).setting) == ["train.lora.rank=16"]
    with pytest.raises(moe_train.UserError, match=r"finds that it fits with train.lora.rank=16$"):
        moe_train.train(None, *settings)


def test_the_printed_command_trains_in_an_empty_folder(tuning, capsys):
    assert main(["plan", str(saved("mixtral")), "train.lora.rank=2", *tuning]) == 0
    program, *arguments = command_in(capsys.readouterr().out)
    assert (program, list(Path().iterdir())) == ("moe-train", [])
    assert main(arguments) == 0
    assert status_of(Path("runs/mixtral"))["outcome"] == "finished"


@pytest.mark.matrix
def test_so_does_the_one_for_several_ranks(quick, capsys):
    assert main(["plan", "tiny", *quick, "--ranks", "2"]) == 0
    command = command_in(capsys.readouterr().out)
    assert not re.search(f"launch/|{re.escape(str(REPOSITORY))}", shlex.join(command))
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(reserved_port()),
    }
    subprocess.run(command, env=environment, check=True)
    assert status_of(Path("runs/tiny"))["outcome"] == "finished"
