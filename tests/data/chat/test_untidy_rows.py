"""Rows that could be taken for something else. Brackets are around what is scored."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_train import UserError
from moe_train.data.readers.json_values import parsed
from tests.support.chats import (
    AGAIN,
    ANSWERED,
    ASK,
    ASKED,
    BAD,
    CALLED,
    CORRECTED,
    FUNCTION,
    GOOD,
    PORT,
    RESULT,
    USUAL,
    calls,
    prepared,
    shared,
    texts,
)
from tests.support.templates import said

SPELLINGS = {
    "JSON": json.dumps,
    "JSON with the content first": lambda turns: json.dumps(turns, sort_keys=True, indent=1),
    "Python": repr,
    "NumPy": lambda turns: str(np.array(turns)),
}
UNSCORED_CALL = CALLED.replace("«tide", "tide").replace("»tool", "tool")
ITEM = {"type": "function_call", "call_id": "c", **FUNCTION}
HUMAN = "\n\nHuman: When?\n\nAssistant: Never.\n\nHuman: Really?\n\nAssistant:"


def part(text, **fields):
    return {"type": "text", "text": text, **fields}


def summary(*rows, **options):
    return prepared(rows, **options).forms["train data"]


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": [ASK, BAD, AGAIN], "completion": [GOOD]}, {}),
        ({"chosen": [ASK, BAD, AGAIN, GOOD], "rejected": [ASK, BAD, AGAIN, BAD]}, {}),
        ({"messages": [ASK, BAD | {"train": False}, AGAIN, GOOD]}, {}),
        ({"dialog": [ASK, BAD | {"weight": 0}, AGAIN, GOOD]}, {"text_field": "dialog"}),
    ],
)
def test_turns_in_a_table_s_cell_are_turns_however_they_are_spelt(spell, row, options):
    cells = {name: spell(turns) for name, turns in row.items()}
    assert texts(cells, file="rows.csv", **options) == [CORRECTED]


@given(st.lists(st.dictionaries(st.text(), st.text() | st.booleans() | st.none() | st.integers())))
def test_a_repr_gives_back_its_value(value):
    assert parsed(repr(value), "it", "here") == value


@pytest.mark.parametrize(
    "answer",
    [
        '{"role": "admin", "name": "Ann"}',
        '{"from": "Cork", "to": "Brest", "value": 3}',
        '[{"port": "Brest"}]',
    ],
)
def test_an_answer_that_is_other_json_stays_text(answer, caplog):
    assert texts({"prompt": "When?", "completion": answer}) == [f"{ASKED}«{answer}<|e|>»"]
    assert ("begin like a list of objects" in caplog.text) == answer.startswith("[")


def test_a_text_column_of_turns_is_a_conversation_but_one_such_document_among_others_is_text():
    row = {"text": json.dumps([ASK, GOOD])}
    assert texts(row) == [ANSWERED]
    assert summary({"text": "import json"}, row) == "text (2)"


def calling(call):
    return {"messages": [ASK, said("assistant", "", tool_calls=[call]), RESULT, GOOD]}


ROWS = {
    "a call with input": (calling({"type": "tool_use", "name": "tide", "input": PORT}), CALLED),
    "arguments beside the function": (
        calling({"function": {"name": "tide"}, "args": PORT}),
        CALLED,
    ),
    "a marked call": (calling(FUNCTION | {"weight": 0}), UNSCORED_CALL),
    "a marked Responses item": (
        {"messages": [ASK, ITEM | {"weight": 0}, RESULT, GOOD]},
        UNSCORED_CALL,
    ),
    "parallel Responses items with the same mark": (
        {"messages": [ASK, ITEM | {"weight": 0}, ITEM | {"weight": 0}, RESULT, GOOD]},
        UNSCORED_CALL.replace("tide(", 'tide({"port": "Brest"})tide('),
    ),
    "a marked part": (
        {"messages": [ASK, said("assistant", [part("Never.", train=False)]), AGAIN, GOOD]},
        CORRECTED,
    ),
    "a marked part of the user's": (
        {"messages": [said("user", [part("When", train=False), part("?")]), GOOD]},
        ANSWERED,
    ),
    "marks as JSON": ({"messages": [ASK, BAD, AGAIN, GOOD], "train": "[0, 0, 0, 1]"}, CORRECTED),
    "a mark for each answer": ({"messages": [ASK, BAD, AGAIN, GOOD], "mask": [1, 0]}, CORRECTED),
    "a turn's own mark beside a list": (
        {"messages": [ASK, BAD | {"weight": 0}, AGAIN, GOOD], "weight": [1, 1]},
        CORRECTED,
    ),
    "marks for turns that are joined": (
        {
            "conversations": shared(
                ("human", "When?"),
                ("gpt", "So:"),
                ("function_call", json.dumps(FUNCTION)),
                ("observation", "12:04"),
                ("gpt", "Noon."),
            ),
            "loss_mask": [0, 0, 0, 0, 1],
        },
        UNSCORED_CALL.replace("})", "})So:"),
    ),
    "a chosen text that repeats its prompt": (
        {"prompt": "When?", "chosen": "When? Noon.", "rejected": "When? Never."},
        ANSWERED,
    ),
    "a chosen text that alone echoes its prompt": (
        {"prompt": "When?", "chosen": "When? Noon.", "rejected": "Never."},
        ASKED + "«When? Noon.<|e|>»",
    ),
    "transcripts": ({"chosen": HUMAN + " Noon.", "rejected": HUMAN + " No."}, CORRECTED),
    "a transcript beside its prompt": ({"prompt": HUMAN, "chosen": HUMAN + " Noon."}, CORRECTED),
    "an answer to a transcript": ({"prompt": HUMAN, "chosen": " Noon."}, CORRECTED),
    "a pair whose metadata differs": (
        {
            "chosen": [ASK | {"id": 1}, BAD | {"id": 2}, AGAIN, GOOD],
            "rejected": [ASK | {"id": 3}, BAD, AGAIN, BAD],
        },
        CORRECTED,
    ),
    "a pair whose calls are spelt differently": (
        {
            "chosen": [ASK, calls(PORT), RESULT, GOOD],
            "rejected": [ASK, ITEM, RESULT, BAD],
        },
        UNSCORED_CALL,
    ),
    "a rejected answer without its context": (
        {"chosen": [ASK, BAD, AGAIN, GOOD], "rejected": "No."},
        CORRECTED,
    ),
    "a pair of one-word answers": (
        {"prompt": "When?", "chosen": "False", "rejected": "True"},
        ASKED + "«False<|e|>»",
    ),
    "OpenAI's request as JSON": (
        {"input": json.dumps({"messages": [ASK]}), "preferred_output": json.dumps([GOOD])},
        ANSWERED,
    ),
    "an empty answer before another": (
        {"messages": [ASK, said("assistant", ""), AGAIN, GOOD]},
        CORRECTED.replace("Never.", ""),
    ),
    "an empty answer that is meant": (
        {"messages": [ASK, said("assistant", "", train=True)]},
        ASKED + "«<|e|>»",
    ),
}


@pytest.mark.parametrize("case", ROWS)
def test_only_what_the_assistant_is_to_write_is_scored(case):
    row, expected = ROWS[case]
    assert texts(row) == [expected]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"instruction": "When?", "output": None}, "output must be text or a list of turns"),
        ({"instruction": "When?", "output": 4}, "output must be text or a list of turns; got 4"),
        ({"instruction": "When?", "input": 0, "output": "Noon."}, "input must be text; got 0"),
        ({"prompt": "When?", "completion": repr([GOOD | {"n": np.ones(1)}])}, "must be JSON"),
        ({"chosen": "When? Noon."}, "text_field=chosen would .* learn any words of the user's"),
        ({"prompt": "When?", "response": "No.", "chosen": "False"}, "may be a mark or an answer"),
        ({"prompt": "When?", "completion": "No.", "label": -1}, "label is -1, which may be a"),
        ({"messages": [ASK, GOOD], "weight": [1, 0, 1]}, r"weight has 3 mark\(s\) for 2 turn"),
        (
            {"messages": [ASK, said("assistant", [part("No, ", train=False), part("noon.")])]},
            "turn 2: train marks only a part of the turn",
        ),
    ],
)
def test_a_row_that_is_unclear_is_refused_with_its_column(row, cause):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1.*{cause}"):
        texts(row)


@pytest.mark.parametrize(
    ("row", "steps", "expected"),
    [
        (
            {"question": "When?", "answer": "Noon."},
            [
                ("answer", "completion", "map other names"),
                ("question", "prompt", "the prompt is missing"),
            ],
            ANSWERED,
        ),
        (
            {"messages": [{"text": "When?", "by": "human"}, {"text": "Noon.", "by": "gpt"}]},
            [("by", "role", "no role"), ("text", "content", "the fields found are 'text', 'by'")],
            ANSWERED,
        ),
        (calling({"name": "tide", "with": PORT}), [("with", "arguments", "no arguments")], CALLED),
    ],
)
def test_following_each_error_s_advice_leads_to_the_right_reading(row, steps, expected):
    names = {}
    for theirs, ours, cause in steps:
        with pytest.raises(UserError, match=rf"{cause}.*data\.rename\.{theirs}={ours}"):
            texts(row, rename=names)
        names[theirs] = ours
    assert texts(row, rename=names) == [expected]


@pytest.mark.parametrize(("name", "mark", "value"), [("keep", "weight", 0), ("skip", "mask", 1)])
def test_a_renamed_mark_holds_for_turns_and_for_rows(name, mark, value):
    rows = {"messages": [ASK, BAD | {name: value}, AGAIN, GOOD]}, {"text": "No.", name: value}
    assert texts(*rows, rename={name: mark}) == [CORRECTED]


@pytest.mark.parametrize("file", ["rows.jsonl", "rows.csv", "rows.parquet"])
@pytest.mark.parametrize(
    ("row", "mark", "yes", "no"),
    [
        ({"text": "Noon."}, "train", True, False),
        ({"input_ids": [1, 2]}, "weight", 1.0, 0.0),
        ({"input_ids": [1, 2]}, "loss_mask", 1, 0),
        ({"prompt": "When?", "completion": "Noon."}, "label", "chosen", "rejected"),
        ({"prompt": "When?", "completion": "Noon."}, "weight", 1, -1),
        ({"prompt": "When?", "completion": "Noon."}, "chosen", True, False),
        ({"messages": [ASK, GOOD]}, "chosen", 1, 0),
        ({"messages": [ASK, GOOD]}, "Loss Weight", "1,00", "0.0E+00"),
    ],
)
def test_a_marked_row_of_any_form_is_left_out_and_counted(file, row, mark, yes, no, caplog):
    store = prepared([row | {mark: yes}, row | {mark: no}], file=file).train["data"]
    assert store.info.sha256 == prepared([row]).train["data"].info.sha256
    assert f"1 row(s) are marked as not to be learnt, and are left out; data.rename.{mark}=" in (
        caplog.text
    )


def test_a_text_s_label_is_a_class_and_its_picture_is_not_used():
    rows = [{"text": f"Day {n}.", "label": n, "image": "a.png"} for n in (-1, 0, 1)]
    assert summary(*rows) == "text (3); fields not used: image, label"
    assert prepared(rows, rename={"label": "train"}).train["data"].info.documents == 1


@pytest.mark.parametrize("columns", [("instruction", "output"), ("prompt", "completion")])
def test_a_row_with_an_empty_answer_is_left_out_and_counted(columns, caplog):
    rows = [dict(zip(columns, ("When?", answer), strict=True)) for answer in ("", " \n", "Noon.")]
    assert texts(*rows) == [ANSWERED]
    assert "2 row(s) have only an empty answer, and are left out" in caplog.text


def test_an_empty_prompt_is_counted(caplog):
    assert texts({"prompt": "", "completion": "Noon."}) == [ANSWERED.replace("When?", "")]
    assert "1 conversation(s) have an empty prompt" in caplog.text


def test_the_unused_fields_of_parts_and_calls_are_named():
    answer = said("assistant", [part("So:", notes=["a"])], tool_calls=[FUNCTION | {"took": 3}])
    assert summary({"messages": [ASK, answer]}) == "messages (1); fields not used: notes, took"


@pytest.mark.parametrize("shown", [False, True])
def test_a_speaker_s_name_is_shown_or_counted(shown, caplog):
    source = USUAL.replace("{{ m.role }}", "{{ m.name or m.role }}") if shown else USUAL
    [text] = texts({"messages": [ASK | {"name": "Ann"}, GOOD]}, source=source)
    assert ("Ann" in text) == shown
    assert ("1 conversation(s) have turns with 'name', which is not" in caplog.text) != shown


def test_a_result_s_name_that_repeats_its_call_s_is_no_loss(caplog):
    assert texts({"messages": [ASK, calls(PORT), RESULT | {"name": "tide"}, GOOD]}) == [CALLED]
    assert not caplog.text
