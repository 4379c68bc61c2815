"""A LoRA run of a real MoE, in stock peft and in llama.cpp."""

import shutil
from typing import NamedTuple

import peft
import pytest
import torch
import transformers

import moe_train
from tests.support.real import MODEL, llama_cpp_perplexity, llama_cpp_tokens, perplexity
from tests.support.text import documents

pytestmark = [pytest.mark.real, pytest.mark.timeout(3600)]

TEXT, LENGTH, CHUNKS = "\n".join(documents(80, seed=1)), 256, 4


class Ours(NamedTuple):
    ids: list[int]
    logits: torch.Tensor  # of the first chunk
    perplexity: float


@pytest.fixture(scope="module")
def ours(tuned):
    """Computed once, so that no two copies of the model are in memory together."""
    model, ids = (
        moe_train.load_model(tuned, merge=True),
        moe_train.load_tokenizer(tuned).encode(TEXT),
    )
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([ids[:LENGTH]])).logits
    return Ours(ids, logits, perplexity(model, ids, LENGTH, CHUNKS))


@torch.no_grad()
def test_peft_loads_the_adapter_with_our_logits(tuned, ours):
    moe_train.export(tuned, "adapter", format="adapter")
    config = peft.PeftConfig.from_pretrained("adapter")
    assert config.base_model_name_or_path == MODEL
    base = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, revision=config.revision, dtype=torch.float32
    )
    ids = torch.tensor([ours.ids[:LENGTH]])
    before = base(input_ids=ids).logits
    after = peft.PeftModel.from_pretrained(base, "adapter")(input_ids=ids).logits
    # By the median token, since a near-tie in routing may flip.
    assert (before - ours.logits).abs().amax(-1).median() > 0.1
    assert (after - ours.logits).abs().amax(-1).median() < 1e-3


def test_llama_cpp_runs_the_gguf_with_our_perplexity(tuned, ours):
    exported = moe_train.export(tuned, "gguf", format="gguf")
    assert exported.kept >= 0.9
    assert llama_cpp_tokens("gguf/model.gguf", TEXT) == ours.ids
    theirs = llama_cpp_perplexity("gguf/model.gguf", TEXT, LENGTH, CHUNKS)
    print(f"perplexity: {theirs} in llama.cpp, {ours.perplexity:.4f} in moe-train")
    assert theirs == pytest.approx(ours.perplexity, rel=0.02)
    shutil.rmtree(exported.dir)
