"""A text begins with the same tokens in training, in the export and in a benchmark."""

import shutil
from pathlib import Path

import pytest
import transformers
from tokenizers import processors

import moe_train
from moe_train.data.corpus import prepare_corpus
from moe_train.data.tokenizer import named_tokenizer
from tests.support import families
from tests.support.runs import REPOSITORY


def starts_of(run):
    """What comes before a text: in a training document, and from the exported tokenizer."""
    data, own = moe_train.load_config(f"{run}/config.yaml").data, moe_train.load_tokenizer(run)
    store = next(iter(prepare_corpus(data, own).train.values()))
    document = store.tokens[: store.offsets[1]].tolist()
    exported = transformers.AutoTokenizer.from_pretrained(moe_train.export(run, "out").dir)
    text = exported.decode(document, skip_special_tokens=True)
    assert exported(text)["input_ids"] == document
    return [token for token in document if token in exported.all_special_ids]


@pytest.mark.parametrize("kind", ["bpe", "GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_model_from_scratch_has_a_start_token_everywhere(kind, quick):
    if kind != "bpe":
        vocabulary = named_tokenizer("bytes").get_vocab()
        getattr(transformers, kind)(vocab=vocabulary, merges=[]).save_pretrained(kind)
    own = [setting for setting in quick if kind == "bpe" or "vocab_size" not in setting]
    run = moe_train.train(None, *own, f"data.tokenizer={kind}", "train.steps=1").dir
    assert starts_of(run) == [moe_train.load_tokenizer(run).eos_token_id]


@pytest.mark.parametrize("expected", [[], [256]])
def test_a_pretrained_model_has_one_only_if_its_tokenizer_adds_it(expected, tuning):
    shutil.copytree(families.saved("llama"), "base")
    tokenizer = named_tokenizer("bytes")
    if expected:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 256)]
        )
    tokenizer.save_pretrained("base")
    run = moe_train.train(None, *tuning, "model.pretrained=base", "train.steps=1")
    assert starts_of(run.dir) == expected


def test_the_export_of_a_released_run_gets_the_start_token_that_it_trained_with():
    shutil.copytree(REPOSITORY / "tests/fixtures/format-1", Path.cwd(), dirs_exist_ok=True)
    assert starts_of("run") == [moe_train.load_tokenizer("run").bos_token_id]
