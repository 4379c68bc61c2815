"""Without --dtype, an export keeps at least 90% of a fine-tune's change."""

import shutil

import pytest
import torch
import transformers
from torch.nn.utils import parameters_to_vector

import moe_train
from moe_train.cli import main
from tests.support.families import saved

SLIGHT, LARGE = "optim.lr=1e-6", "optim.lr=0.02"


@pytest.fixture
def tune(tuning):
    shutil.copytree(saved("mixtral", torch.bfloat16), "base")

    def train(name, *settings):
        start = [] if "init_from" in str(settings) else ["model.pretrained=base"]
        short = "train.steps=2", "train.precision=fp32", f"run.dir={name}"
        return moe_train.train(None, *tuning, *start, *short, *settings).dir

    return train


def weights(folder):
    """In the dtype that transformers chooses for the folder."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return parameters_to_vector(model.parameters()).detach().double()


def share_in(export, run):
    trained = (
        parameters_to_vector(moe_train.load_model(run, merge=True).parameters()).detach().double()
    )
    change = trained - weights("base")
    return float((weights(export) - weights("base")) @ change / (change @ change))


@pytest.mark.parametrize("method", ["train.lora.rank=0", "train.lora.rank=2"])
def test_a_slight_change_widens_the_export_unless_a_dtype_is_given(method, tune, capsys):
    run = tune("run", SLIGHT, method)
    wide, narrow = moe_train.export(run, "wide"), moe_train.export(run, "narrow", dtype="bf16")
    assert (wide.dtype, wide.kept, narrow.dtype) == ("fp32", 1, "bf16")
    assert share_in("wide", run) == pytest.approx(1)
    assert narrow.kept == pytest.approx(share_in("narrow", run), abs=1e-3)
    assert f"only {narrow.kept:.1%}" in wide.widened
    assert main(["export", str(run), "printed"]) == 0
    assert "100.0% survives" in capsys.readouterr().out


def test_a_large_change_stays_in_16_bits_while_its_start_can_be_read(tune):
    run = tune("run", LARGE)
    done = moe_train.export(run, "out")
    assert (done.dtype, done.widened) == ("bf16", None)
    assert done.kept == pytest.approx(share_in("out", run), abs=1e-3)
    shutil.rmtree("base")
    assert moe_train.export(run, "without").dtype == "fp32"
    assert moe_train.export(run, "asked", dtype="original").kept is None


def test_a_slight_run_is_not_lost_in_its_child_its_average_or_a_pruned_model(tune, corpus_file):
    first = tune("first", SLIGHT, "checkpoint.every=1")
    second = tune("second", SLIGHT, f"run.init_from={first}")
    mean = moe_train.average(*first.glob("checkpoints/step-*"), out="mean")
    for name, run in {"child": second, "averaged": mean}.items():
        moe_train.export(run, name)
        assert share_in(name, run) == pytest.approx(1)
    pruned = moe_train.prune(first, "pruned", corpus_file, tokens=64)
    head = transformers.AutoModelForCausalLM.from_pretrained("pruned").lm_head.weight
    assert head.equal(moe_train.load_model(first, merge=True).lm_head.weight)
    assert pruned.change_kept == 1


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", ["model.moe.experts=4", "model.dtype=bf16"]),
        ("mixtral", ["model.quantize=nf4", "train={lora: {rank: 2}, unfreeze: [norm]}"]),
    ],
)
def test_the_share_is_given_after_upcycling_and_quantising(family, settings, tuning):
    base = f"model.pretrained={saved(family, torch.bfloat16, wide=True)}"
    run = moe_train.train(None, *tuning, base, *settings, LARGE, "train.steps=2").dir
    assert moe_train.export(run, "out").kept == pytest.approx(1, abs=0.05)
