"""Tiny models through llama.cpp's converter and programs. Nothing is downloaded."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import transformers

import moe_train
from tests.support.chats import template
from tests.support.families import MOE, SIZES, saved
from tests.support.real import llama_cpp_perplexity, llama_cpp_tokens, perplexity
from tests.support.templates import said
from tests.support.text import documents

pytestmark = pytest.mark.real

TEXT = " ".join(documents(10, seed=1))


def assert_llama_cpp_agrees(run, start, text=TEXT):
    moe_train.export(run, "out", format="gguf")
    assert [path.name for path in Path("out").iterdir()] == ["model.gguf"]
    ids = moe_train.load_tokenizer(run).encode(text, add_special_tokens=False)
    ids = ids if start is None else [start, *ids]
    assert llama_cpp_tokens("out/model.gguf", text) == ids
    expected = perplexity(moe_train.load_model(run, merge=True), ids, 32, 3, start)
    assert llama_cpp_perplexity("out/model.gguf", text, 32, 3) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("router", ["softmax", "sigmoid"])
def test_a_model_from_scratch_runs_with_its_own_tokenizer(router, quick):
    run = moe_train.train(None, *quick, f"model.moe.router={router}", "model.init_std=0.2").dir
    assert_llama_cpp_agrees(run, moe_train.load_tokenizer(run).bos_token_id)


def test_a_lora_run_is_merged(tuning):
    settings = f"model.pretrained={saved('granitemoe')}", "train.lora.rank=2", "optim.lr=0.02"
    assert_llama_cpp_agrees(moe_train.train(None, *tuning, *settings).dir, None)


def test_a_sentencepiece_model_keeps_its_tokens_or_is_refused(tuning):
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
    with pytest.raises(moe_train.UserError, match=r"needs the tokenizer's tokenizer\.model"):
        moe_train.export(run, "without", format="gguf")


def test_a_chat_is_split_alike_unless_a_token_strips_its_neighbours(tuning):
    base = shutil.copytree(saved("granitemoe"), "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    chats = ([said("user", f"{n}?"), said("assistant", "No.")] for n in range(200))
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))
    settings = *tuning, "model.pretrained=base", "data.train=chats.jsonl", "train.steps=1"
    tokenizer.chat_template = template(end="<|e|>\n")
    tokenizer.add_tokens(transformers.AddedToken("<|e|>", special=True))
    tokenizer.save_pretrained(base)
    run = moe_train.train(None, *settings, "run.dir=plain").dir
    assert "and a chat as training did" in moe_train.export(run, "out", format="gguf").tokenization

    tokenizer = transformers.AutoTokenizer.from_pretrained(saved("granitemoe"))
    tokenizer.chat_template = template(end="<|e|>\n")
    tokenizer.add_tokens(transformers.AddedToken("<|e|>", special=True, rstrip=True))
    tokenizer.save_pretrained(base)
    run = moe_train.train(None, *settings, "run.dir=stripping").dir
    with pytest.raises(moe_train.UserError, match="into other tokens than training did"):
        moe_train.export(run, "other", format="gguf")
    assert not Path("other").exists()
