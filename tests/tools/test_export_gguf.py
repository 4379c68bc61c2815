"""The refusals. tests/real runs llama.cpp itself."""

from pathlib import Path

import pytest

import moe_train
from moe_train.cli import main
from tests.support.families import saved


@pytest.fixture(autouse=True)
def _failing_converter(monkeypatch):
    monkeypatch.delenv("MOE_TRAIN_LLAMA_CPP", raising=False)
    Path("source").mkdir()
    Path("source/convert_hf_to_gguf.py").write_text(
        "class ModelBase: ...\nclass TextModel(ModelBase): _set_vocab_gpt2 = None\n"
        "def main(): raise SystemExit('ERROR:hf-to-gguf:Model X is not supported')"
    )


def refusal(run, capsys, *flags):
    assert main(["export", str(run), "out", "--format", "gguf", *flags]) == 2
    assert not [*Path().glob("out"), *Path().glob(".export*")]
    return capsys.readouterr().err


def test_a_missing_converter_comes_with_the_way_to_get_it(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "git clone" in refusal("run", capsys)
    monkeypatch.setenv("MOE_TRAIN_LLAMA_CPP", "elsewhere")
    assert "elsewhere has no convert_hf_to_gguf.py" in refusal("run", capsys)


def test_a_model_that_llama_cpp_would_miscompute_is_refused(quick, capsys):
    run = moe_train.train(None, *quick, "model.moe.normalize=false", "train.steps=1").dir
    assert "would normalise the routing weights" in refusal(run, capsys, "--llama-cpp", "source")


def test_the_converters_own_refusal_is_passed_on(tuning, capsys):
    run = moe_train.train(None, *tuning, f"model.pretrained={saved('gpt2')}", "train.steps=1").dir
    message = refusal(run, capsys, "--llama-cpp", "source")
    assert "Model X is not supported). Update llama.cpp" in message
