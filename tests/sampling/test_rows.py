"""A row is prompted with the tokens that training puts before its answer."""

import json
from pathlib import Path

import pytest
from transformers import LlamaConfig

from moe_train import UserError
from moe_train.config.data import DataConfig, SourceConfig
from moe_train.data.sources import find_source
from moe_train.sampling.rows import RowEncoder, read_questions
from tests.support.chats import (
    AGAIN,
    ASK,
    ASKED,
    BAD,
    GOOD,
    PORT,
    RESULT,
    USUAL,
    calls,
    prepared,
    shared,
    template,
)
from tests.support.templates import said, tokenizer_for

TOOLS = [{"type": "function", "function": {"name": "tide"}}]
WITH_OPTION = template(before="{{ mood }}")
CONFIG = LlamaConfig(max_position_embeddings=200)


def rows_of(*records, file="rows.jsonl", source=USUAL, data=None, **options):
    if records:
        Path(file).write_text("".join(json.dumps(record) + "\n" for record in records))
    tokenizer = tokenizer_for(source or USUAL)
    tokenizer.chat_template = source
    found = find_source(SourceConfig(path=[file]), DataConfig(**data or {}))
    rows = list(RowEncoder(tokenizer, CONFIG, **options).rows(read_questions(found, set())))
    return rows, [tokenizer.decode(row.ids) for row in rows]


@pytest.mark.parametrize(
    ("record", "file"),
    [
        ({"messages": [ASK, GOOD], "tools": TOOLS}, "rows.jsonl"),
        ({"messages": [ASK, BAD | {"weight": 0}, AGAIN, GOOD]}, "rows.jsonl"),
        ({"conversations": shared(("human", "When?"), ("gpt", "Noon."))}, "rows.parquet"),
        ({"prompt": "When?", "completion": "Noon.", "system": "Be brief."}, "rows.csv"),
        ({"prompt": "Say <|e|>", "completion": "Noon.", "history": [["a", "b"]]}, "rows.jsonl"),
        ({"prompt": [ASK, calls(PORT), RESULT], "completion": [GOOD]}, "rows.jsonl"),
        ({"prompt": ASKED, "completion": "Noon.<|e|>"}, "rows.jsonl"),
        ({"instruction": "When?", "input": "In Brest.", "output": "Noon."}, "rows.csv"),
        ({"prompt": "When?", "chosen": "Noon.", "rejected": "Never."}, "rows.jsonl"),
        ({"input_ids": [1, 2, *b"Noon."], "labels": [-100, -100, *b"Noon."]}, "rows.jsonl"),
    ],
)
def test_a_prompt_has_the_tokens_that_training_puts_before_the_answer(record, file):
    trained_on = prepared([record], file=file).train["data"]
    [row], _ = rows_of(file=file)
    assert row.ids == trained_on.opening(256)
    assert row.columns["answer"] == "Noon."


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"prompt": "When?"}, ASKED),
        ({"prompt": "When?", "completion": None}, ASKED),
        ({"Question": "When?"}, ASKED),
        ({"prompt": [ASK]}, ASKED),
        ({"messages": [ASK]}, ASKED),
        ("When?", ASKED),
        ({"prompt": "\n\nHuman: When?\n\nAssistant:"}, ASKED),
        ({"prompt": "When?", "tools": TOOLS}, "has tide;" + ASKED),
        ({"instruction": "When?", "input": "Here."}, "user>When?\n\nHere.<|e|>assistant>"),
        ({"messages": [ASK, BAD], "prompt": "So?"}, ASKED + "Never.<|e|>user>So?<|e|>assistant>"),
        ({"messages": [ASK, BAD], "label": False}, ASKED),
        ({"text": "When?"}, "<|endoftext|>When?"),
    ],
)
def test_a_row_needs_no_answer(record, text):
    [row], texts = rows_of(record)
    assert texts == [text]
    assert "answer" not in row.columns


def test_a_template_gets_a_rows_variables():
    record = {"prompt": "When?", "chat_template_kwargs": {"mood": "calm;"}}
    assert rows_of(record, source=WITH_OPTION)[1] == ["calm;" + ASKED]


def test_a_string_is_a_turn_only_for_a_model_with_a_template():
    records = {"prompt": "When?"}, {"text": "When?"}, {"prompt": [ASK]}
    plain = "<|endoftext|>When?"
    assert rows_of(*records, chat=False)[1] == [plain, plain, ASKED]
    assert rows_of(*records, chat=True)[1] == [ASKED] * 3
    by_plain_template = "<|endoftext|>User:\nWhen?\n\nAssistant:\n"
    assert rows_of(*records, source=None)[1] == [plain, plain, by_plain_template]


def test_a_rows_own_system_prompt_comes_first():
    _, texts = rows_of({"prompt": "When?"}, {"prompt": "When?", "system": "Own"}, system="All")
    assert texts == [f"system>All<|e|>{ASKED}", f"system>Own<|e|>{ASKED}"]


def test_a_reward_gets_the_prompt_in_its_form_and_the_answer():
    rows, _ = rows_of(
        {"prompt": "When?", "completion": "At 12.", "solution": "12", "secret": 1},
        {"messages": [ASK, calls(json.dumps(PORT))]},
        data={"rename": {"solution": "answer", "secret": None}},
    )
    assert [row.prompt for row in rows] == ["When?", [ASK]]
    assert rows[0].record == {"prompt": "When?", "completion": "At 12.", "solution": "12"}
    assert rows[0].columns == rows[0].record | {"answer": "12"}
    assert json.loads(rows[1].columns["answer"]) == [{"name": "tide", "arguments": PORT}]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"query": "When?"}, "data.rename.query=prompt"),
        ({"prompt": " "}, "the prompt is empty"),
        ({"messages": [GOOD]}, "the prompt is empty"),
        ({"prompt": 5}, "prompt must be text"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": "a" * 200}, "tokens"),
        ({"prompt": [said("user", "[INST] When?")]}, "has been through a chat template"),
        ({"input_ids": [9999]}, "the tokenizer's ids end"),
        ([1], "must be an object"),
    ],
)
def test_a_bad_row_is_named(record, cause):
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 2.*{cause}"):
        rows_of({"prompt": "When?"}, record)


def test_a_file_that_is_one_text_is_refused():
    Path("prompts.txt").write_text("When?\nWhere?\n")
    with pytest.raises(UserError, match="is one text, not rows"):
        rows_of(file="prompts.txt")
