import fcntl
import json
import re
from pathlib import Path

import pytest
import torch

import moe_train
from moe_train import UserError
from moe_train.cli import main
from moe_train.inference import author, file_generation
from tests.support.chats import ASK, BAD, SAYINGS, texts
from tests.support.runs import REPOSITORY

ROWS = [{"id": number, "prompt": asked} for number, asked in enumerate([*SAYINGS, "é?", "b", "c"])]
RANDOM = {"samples": 2, "temperature": 3, "max_new_tokens": 5}
OUT = Path("out.jsonl")


@pytest.fixture(scope="module")
def model(chat_run):
    return moe_train.load_model(chat_run)


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def test_each_row_comes_back_in_order_with_its_completions(chat_run, capsys):
    Path("in.csv").write_text("n;query\n" + "".join(f"{n};{q}\n" for n, q in enumerate(SAYINGS)))
    arguments = f"generate {chat_run} --prompts in.csv --out new/out.jsonl --temperature 0"
    assert main([*arguments.split(), "data.rename.query=prompt"]) == 0
    assert lines_of("new/out.jsonl") == [
        {"n": str(n), "query": asked, "completions": [said]}
        for n, (asked, said) in enumerate(SAYINGS.items())
    ]
    assert capsys.readouterr().out == "new/out.jsonl: 3 row(s)\n"


def test_a_list_gives_a_list_with_the_samples_of_a_file(model):
    moe_train.generate_file(model, ROWS, OUT, **RANDOM)
    prompts = [row["prompt"] for row in ROWS]
    listed = moe_train.generate(model, prompts, chat=True, temperature=3, max_new_tokens=5)
    assert listed == [row["completions"][0] for row in lines_of(OUT)]
    assert listed != [row["completions"][1] for row in lines_of(OUT)]
    assert moe_train.generate(model, []) == []


def test_min_new_tokens_puts_off_the_end(model):
    options = {"chat": True, "temperature": 0, "max_new_tokens": 7}
    assert moe_train.generate(model, "sky", **options) == "blue"
    assert len(moe_train.generate(model, "sky", min_new_tokens=7, **options)) > len("blue")


def test_a_job_that_was_cut_anywhere_ends_as_an_unbroken_one(model, monkeypatch):
    blocks = []

    def watched(model, tokenizer, rows, *args, **options):
        blocks.append([row.number for row in rows])
        return complete(model, tokenizer, rows, *args, **options)

    complete = file_generation.complete
    monkeypatch.setattr(file_generation, "complete", watched)
    monkeypatch.setitem(file_generation._BLOCK_SEQUENCES, "cpu", 4)
    moe_train.generate_file(model, ROWS, OUT, **RANDOM)
    whole = OUT.read_bytes()
    three_rows = len(b"".join(whole.splitlines(keepends=True)[:3]))
    in_a_character = whole.index("é?".encode()) + 1
    for start in (whole[:three_rows], whole[: three_rows - 1], whole[:in_a_character] + b"\0\0"):
        OUT.write_bytes(start)
        blocks.clear()
        moe_train.generate_file(model, ROWS, OUT, **RANDOM)
        assert OUT.read_bytes() == whole
        assert blocks == [[2, 3], [4, 5]]


def test_another_job_is_noticed_and_its_file_left_alone(model, chat_run, finished_run):
    moe_train.generate_file(chat_run, ROWS, OUT, **RANDOM)
    OUT.write_bytes(before := OUT.read_bytes()[:-9])
    for cause, run, rows, changes in [
        ("seed=0, not 1", chat_run, ROWS, {"seed": 1}),
        ("samples=2, not 3", chat_run, ROWS, {"samples": 3}),
        ("system=None", chat_run, ROWS, {"system": "Hi"}),
        ("experts_per_token=None, not 1", chat_run, ROWS, {"experts_per_token": 1}),
        ("other rows", chat_run, [*ROWS[:-1], {"prompt": "d"}], {}),
        ("another model", finished_run.dir, ROWS, {}),
    ]:
        with pytest.raises(UserError, match=f"was begun with {cause}"):
            moe_train.generate_file(run, rows, OUT, **RANDOM | changes)
    assert OUT.read_bytes() == before


def test_a_loaded_model_that_has_learnt_since_is_another_model(chat_run):
    model = moe_train.load_model(chat_run)
    moe_train.generate_file(model, ROWS[:1], OUT, max_new_tokens=1)
    with torch.no_grad():
        model.get_input_embeddings().weight[0] += 1
    with pytest.raises(UserError, match="another model"):
        moe_train.generate_file(model, ROWS[:1], OUT, max_new_tokens=1)


def test_nothing_of_the_users_is_overwritten(model):
    def refused(cause, prompts=ROWS, out=OUT, **options):
        before = {path: path.read_bytes() for path in Path().glob("*.jsonl")}
        with pytest.raises(UserError, match=cause):
            moe_train.generate_file(model, prompts, out, **RANDOM, **options)
        assert before.items() <= {path: path.read_bytes() for path in before}.items()

    Path("mine.jsonl").write_text('{"prompt": "sky", "answer": "blue"}')
    refused("exists, and has no", out="mine.jsonl")
    refused("would be among the prompts", "mine.jsonl", "mine.jsonl")
    refused("would be among the prompts", "*.jsonl")
    refused(
        "mine.jsonl exists", [{"prompt": "a", "answer": "b"}], reward="exact", best="mine.jsonl"
    )
    moe_train.generate_file(model, ROWS, OUT, **RANDOM)
    refused("'completions' would be replaced", OUT, "next.jsonl")
    with OUT.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        refused("another job is writing")
    OUT.write_bytes(OUT.read_bytes().partition(b"\n")[0] + b"\nmy note")
    refused("line 2 is not what this job wrote")


@pytest.mark.parametrize(
    ("columns", "fault"),
    [
        ({}, "needs the column 'answer'"),
        ({"answer": ""}, "failed: the row has no answer"),
        ({"answer": "many"}, "failed: the answer 'many' holds no number"),
    ],
)
def test_a_bad_last_row_is_named_before_the_weights_are_read(chat_run, monkeypatch, columns, fault):
    monkeypatch.setattr(author, "running", None)
    last = json.dumps({"prompt": "a"} | columns)
    Path("in.jsonl").write_text('{"prompt": "a", "answer": 7}\n' * 50 + last)
    with pytest.raises(UserError, match=rf"in\.jsonl, line 51: the reward number {fault}"):
        moe_train.generate_file(chat_run, "in.jsonl", OUT, reward="number")
    assert not OUT.exists()


def test_the_best_of_each_row_trains_as_it_was_prompted(model, monkeypatch, caplog):
    def by_sample(prompts, completions, scores, **_):
        return scores[0]

    def scripted(*args, **options):
        for each in complete(*args, **options):
            ends = ["token", "token", "length"]
            ended = [c._replace(end=end) for c, end in zip(each.completions, ends, strict=True)]
            yield each._replace(texts=["one", "two", "cut"], completions=ended)

    complete = file_generation.complete
    monkeypatch.setattr(file_generation, "complete", scripted)
    rows = [
        {"prompt": "sky", "scores": [1, 2, 3]},
        {"messages": [ASK, BAD, ASK, BAD], "scores": [1, None, 0]},
        {"prompt": "mood", "scores": [0, -1, 5]},
    ]
    options = {"samples": 3, "max_new_tokens": 1, "system": "Hi", "reward": by_sample}
    result = moe_train.generate_file(model, rows, OUT, best="best.jsonl", **options)
    assert result == (OUT, 3, 11 / 8, 2)
    assert [line["cut_off"] for line in lines_of(OUT)] == [[False, False, True]] * 3
    assert "leaves out 1 row(s) with no reward above 0" in caplog.text
    asked = "user>When?<|e|>assistant>"
    assert texts(*lines_of("best.jsonl")) == [
        f"system>Hi<|e|>{asked}Never.<|e|>{asked}«one<|e|>»",
        "system>Hi<|e|>user>sky<|e|>assistant>«two<|e|>»",
    ]

    monkeypatch.setattr(author, "running", None)
    assert moe_train.generate_file(model, rows, OUT, best="best.jsonl", **options) == result
    assert (
        moe_train.generate_file(model, rows, OUT, best="b.jsonl", min_reward=0, **options).kept == 3
    )


def test_the_python_examples_of_the_page_run(model):
    page = (REPOSITORY / "docs/sampling.md").read_text()
    names = {"moe_train": moe_train, "model": model}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert [text[:6] for text in names["texts"]] == ["import", "def ma"]
    assert names["chat"].messages[-1]["content"] == names["answer"]
