"""The refusals. tests/real runs llama.cpp itself."""

from pathlib import Path

import pytest
from tokenizers import normalizers

import moe_train
from moe_train.cli import main
from moe_train.data.tokenizer import named_tokenizer
from moe_train.exporting.gguf_check import require_a_check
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


def test_a_file_that_llama_tokenize_splits_otherwise_is_not_kept(quick, capsys):
    converter = Path("source/convert_hf_to_gguf.py")
    converter.write_text(converter.read_text().replace("raise SystemExit", "print"))
    (program := Path("source/build/bin/llama-tokenize")).parent.mkdir(parents=True)
    program.write_text("#!/bin/sh\necho '[1, 2, 3]'\n")
    program.chmod(0o755)
    run = moe_train.train(None, *quick, "train.steps=1").dir
    message = refusal(run, capsys, "--llama-cpp", "source")
    assert "into other tokens than training did" in message


def test_a_tokenizer_with_rules_of_its_own_needs_llama_tokenize():
    tokenizer = named_tokenizer("bytes")
    require_a_check(tokenizer, None)
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(moe_train.UserError, match="needs llama-tokenize"):
        require_a_check(tokenizer, None)
