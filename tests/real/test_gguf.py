"""Tiny models through llama.cpp's converter and programs. Nothing is downloaded."""

import shutil
from pathlib import Path

import pytest
import sentencepiece
import transformers

import moe_train
from tests.support.families import MOE, SIZES, saved
from tests.support.real import llama_cpp_perplexity, llama_cpp_tokens, perplexity
from tests.support.text import documents

pytestmark = pytest.mark.real

TEXT = " ".join(documents(10, seed=1))


def assert_llama_cpp_agrees(run, start, text=TEXT):
    moe_train.export(run, "out", format="gguf")
    assert [path.name for path in Path("out").iterdir()] == ["model.gguf"]
    ids = moe_train.load_tokenizer(run).encode(text, add_special_tokens=False)
    ids = ids if start is None else [start, *ids]
    assert llama_cpp_tokens("out/model.gguf", text) == ids
    expected = perplexity(moe_train.load_model(run), ids, 32, 3, start)
    assert llama_cpp_perplexity("out/model.gguf", text, 32, 3) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("router", ["softmax", "sigmoid"])
def test_a_model_from_scratch_runs_with_its_own_tokenizer(router, quick):
    run = moe_train.train(None, *quick, f"model.moe.router={router}", "model.init_std=0.2").dir
    assert_llama_cpp_agrees(run, moe_train.load_tokenizer(run).bos_token_id)


def test_a_lora_run_is_merged(tuning):
    settings = f"model.pretrained={saved('granitemoe')}", "train.lora.rank=2", "optim.lr=0.02"
    assert_llama_cpp_agrees(moe_train.train(None, *tuning, *settings).dir, None)


def test_a_sentencepiece_model_keeps_its_tokens_or_warns(tuning, caplog):
    Path("base").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents(200)),
        model_prefix="base/tokenizer",
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        normalization_rule_name="identity",
    )
    tokenizer = transformers.LlamaTokenizer.from_pretrained("base", add_bos_token=True)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|end|>"]})
    tokenizer.save_pretrained("base")
    settings = SIZES | MOE["mixtral"] | {"vocab_size": 361, "bos_token_id": 1, "eos_token_id": 2}
    transformers.MixtralForCausalLM(transformers.MixtralConfig(**settings)).save_pretrained("base")
    run = moe_train.train(None, *tuning, "model.pretrained=base").dir
    assert_llama_cpp_agrees(run, 1)
    assert llama_cpp_tokens("out/model.gguf", "<|end|>") == [1, 360]
    shutil.rmtree("base")
    moe_train.export(run, "without", format="gguf")
    assert "may split text into other tokens" in caplog.text
