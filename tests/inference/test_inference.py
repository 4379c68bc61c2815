import json
import math
from pathlib import Path

import pytest
import torch

import moe_train
from moe_train import UserError
from moe_train.cli import main
from tests.support.text import write_corpus, write_jsonl


def test_eval_repeats_the_runs_last_validation(finished_run):
    expected = {name: v for name, v in finished_run.metrics.items() if name.startswith("val/")}
    assert moe_train.evaluate(finished_run.dir) == {"step": 6, **expected}


def test_eval_of_a_file_is_transformers_own_loss_on_each_document(finished_run):
    texts = ["The heron mends 東京.", "No engine"]
    model = moe_train.load_model(finished_run.dir)
    tokenizer = moe_train.load_tokenizer(finished_run.dir)
    nats = tokens = 0
    for text in texts:
        ids = torch.tensor(
            [[tokenizer.bos_token_id, *tokenizer.encode(text), tokenizer.eos_token_id]]
        )
        nats += model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1)
        tokens += ids.numel() - 1
    assert tokens <= 32  # one row, so that neither document is cut
    metrics = moe_train.evaluate(finished_run.dir, write_jsonl(Path("a.jsonl"), texts))
    assert metrics["val/loss"] == pytest.approx(nats / tokens)
    size = len("".join(texts).encode())
    assert metrics["val/bits_per_byte"] == pytest.approx(nats / math.log(2) / size)


def test_every_file_that_is_named_is_scored(finished_run, capsys):
    for seed, name in enumerate(["a.jsonl", "b.jsonl"]):
        write_corpus(Path(name), 5, seed)
    flags = "--data", "a.jsonl", "--data", "b.jsonl", "--json"
    assert main(["eval", str(finished_run.dir), *flags]) == 0
    metrics = json.loads(capsys.readouterr().out)
    alone = [moe_train.evaluate(finished_run.dir, f"{name}.jsonl")["val/loss"] for name in "ab"]
    assert [metrics["val/a/loss"], metrics["val/b/loss"]] == alone
    assert min(alone) < metrics["val/loss"] < max(alone)


def test_eval_notices_that_the_runs_text_has_changed(quick):
    run = moe_train.train(None, *quick, f"data.train={write_corpus(Path('a.jsonl'))}")
    write_corpus(Path("a.jsonl"), seed=1)
    with pytest.raises(UserError, match="--data"):
        moe_train.evaluate(run.dir)


def test_greedy_generation_takes_the_likeliest_token_each_time(finished_run):
    model = moe_train.load_model(finished_run.dir)
    tokenizer = moe_train.load_tokenizer(finished_run.dir)
    ids = [tokenizer.bos_token_id, *tokenizer.encode("The heron")]
    for _ in range(4):
        ids.append(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax().item())
    text = moe_train.generate(finished_run.dir, "The heron", max_new_tokens=4, temperature=0)
    assert text == tokenizer.decode(ids[1:])


def test_sampling_depends_on_the_seed_alone(finished_run):
    texts = [moe_train.generate(finished_run.dir, max_new_tokens=9, seed=s) for s in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("option", [{"temperature": -1}, {"top_p": 0}, {"max_new_tokens": 0}])
def test_an_impossible_sampling_option_is_named(finished_run, option):
    with pytest.raises(UserError, match=next(iter(option))):
        moe_train.generate(finished_run.dir, **option)
