"""What a row says of its own structure is applied, once. Brackets are around what is scored."""

import json

import pytest

from moe_train import UserError
from moe_train.data.chat.encoder import ChatEncoder
from moe_train.data.readers.conversation import Conversation
from tests.support.chats import (
    AGAIN,
    ANSWERED,
    ASK,
    ASKED,
    BAD,
    CORRECTED,
    GOOD,
    prepared,
    template,
    texts,
)
from tests.support.templates import said, tokenizer_of

NAN = float("nan")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [ASK, GOOD]}, ANSWERED),
        ({"conversations": json.dumps([ASK, GOOD])}, ANSWERED),
        ({"instruction": "When?", "output": "Noon."}, ANSWERED),
        ({"prompt": "When?", "chosen": "Noon.", "rejected": "No."}, ANSWERED),
        ({"input_ids": [*b"a:bc"], "labels": [-100, -100, *b"bc"]}, "a:«bc»"),
    ],
)
def test_a_row_s_structure_comes_before_its_text(row, expected):
    assert texts(row | {"text": "When? Noon."}) == [expected]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"conversation": "thread-7", "messages": 12}, {}),
        ({"prompt": "Write a line.", "completion": None}, {}),
        ({"input_ids": [1, 2], "attention_mask": [1, 1], "labels": 1}, {}),
        ({"messages": [ASK, GOOD]}, {"rename": {"messages": None}}),
    ],
)
def test_text_is_read_where_no_other_column_says_more(row, options):
    corpus = prepared([row | {"text": "Noon."}], **options)
    assert corpus.train["data"].tokens[1:].tolist() == [*b"Noon."]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"messages": [ASK, GOOD], "weight": NAN}, "weight"),
        ({"messages": [ASK, GOOD], "Train": "maybe"}, "Train"),
        ({"messages": [ASK, GOOD], "label": "n/a"}, "label"),
        ({"messages": [ASK, GOOD], "loss_mask": [0, NAN]}, "loss_mask"),
        ({"messages": [ASK, GOOD | {"weight": 0.5}]}, "weight"),
        ({"messages": [ASK, said("assistant", [{"text": "Noon.", "train": "?"}])]}, "train"),
        ({"prompt": "When?", "completion": "Noon.", "chosen": "N/A"}, "chosen"),
        ({"text": "Noon.", "train": NAN}, "train"),
        ({"text": "Noon.", "label": False}, "label"),
        ({"input_ids": [1, 2], "mask": [1, 0]}, "mask"),
    ],
)
def test_a_mark_that_cannot_be_read_is_refused_until_it_is_ignored(row, column):
    with pytest.raises(UserError, match=rf"line 1.*data\.rename\.{column}=(null|loss_mask)"):
        texts(row)
    assert prepared([row], rename={column: None}).train["data"].info.documents == 1


@pytest.mark.parametrize("file", ["rows.csv", "rows.parquet"])
def test_an_empty_mark_means_yes_only_where_no_other_row_says_yes(file):
    good, bad = ({"prompt": "When?", "completion": text} for text in ("Noon.", "Never."))
    assert texts(good | {"train": None}, bad | {"train": False}, file=file) == [ANSWERED]
    with pytest.raises(UserError, match="train is empty"):
        texts(bad | {"train": None}, good | {"train": True}, file=file)


def test_a_misspelt_name_of_a_mark_is_refused():
    with pytest.raises(UserError, match=r"rename\.skipp has no effect"):
        texts({"messages": [ASK, GOOD], "skip": True}, rename={"skipp": "mask"})


def test_a_label_is_a_class_unless_others_are_verdicts():
    row = {"messages": [ASK, GOOD]}
    assert texts(row | {"label": "tides"}) == [ANSWERED]
    with pytest.raises(UserError, match="line 1: label is 'unsure'"):
        texts(row | {"label": "unsure"}, row | {"label": True})


@pytest.mark.parametrize(
    "boundaries",
    [
        {"attention_mask": [1, 1, 1, 2, 2, 0, 0]},
        {"position_ids": [0, 1, 2, 0, 1, 0, 0]},
        {"position_ids": [2, 3, 4, 2, 3, 1, 1], "attention_mask": [1, 1, 1, 1, 1, 0, 0]},
        {"seq_lengths": [3, 2], "loss_mask": [1.0] * 7},
        {"seq_lens": [3, 4], "attention_mask": [1, 1, 1, 1, 1, 0, 0]},
        {"cu_seqlens": [0, 3, 5]},
        {"seq_start_id": [0, 3], "attention_mask": [1, 1, 1, 1, 1, 0, 0]},
        {"segment_ids": [1, 1, 1, 2, 2, 0, 0]},
        {"document_ids": [7, 7, 7, 4, 4, -1, -1], "text": "abcde"},
    ],
    ids=lambda columns: next(iter(columns)),
)
@pytest.mark.parametrize("file", ["rows.jsonl", "rows.parquet"])
def test_a_packed_row_s_documents_stay_apart(boundaries, file):
    assert texts({"input_ids": [*b"abcde.."]} | boundaries, file=file) == ["a«bc»", "d«e»"]


def test_columns_that_divide_nothing_leave_a_row_whole():
    row = {"input_ids": [*b".abc"], "attention_mask": [0, 1, 1, 1], "position_ids": [1, 0, 1, 2]}
    assert texts(row | {"length": 3, "seq_lengths": [3], "doc_id": "x"}) == ["a«bc»"]


@pytest.mark.parametrize("lengths", [[2, 9], [1, 1], [6, -1]])
def test_lengths_that_do_not_fit_the_row_are_refused(lengths):
    with pytest.raises(UserError, match="does not divide the row's 5 input_ids"):
        texts({"input_ids": [*b"abcde"], "seq_lengths": lengths})


EARLIER = {
    "pairs": {"history": [["When?", "Never."]]},
    "turns": {"chat_history": [ASK, BAD]},
    "turns with the prompt": {"history": json.dumps([ASK, BAD, AGAIN])},
    "context": {"context": [ASK, BAD]},
    "messages": {"messages": [ASK, BAD]},
    "messages with the prompt": {"messages": [ASK, BAD, AGAIN]},
}
LATER = {
    "completion": {"prompt": "Really?", "completion": "Noon."},
    "lists": {"prompt": [AGAIN], "completion": [GOOD]},
    "preference": {"question": "Really?", "chosen": "Noon.", "rejected": "No."},
}


@pytest.mark.parametrize("earlier", EARLIER)
@pytest.mark.parametrize("later", LATER)
def test_earlier_turns_come_once_before_any_form_of_prompt(earlier, later):
    assert texts(EARLIER[earlier] | LATER[later]) == [CORRECTED]


DRY, TOLD = said("system", "Be dry."), "system>Be dry.<|e|>"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"history": [ASK, BAD], "messages": [DRY, AGAIN, GOOD]},
            TOLD + CORRECTED,
        ),
        ({"history": [ASK, BAD], "chosen": [AGAIN, GOOD], "rejected": [AGAIN, BAD]}, CORRECTED),
        ({"prompt": [ASK, BAD], "chosen": [AGAIN, GOOD], "rejected": [AGAIN, BAD]}, CORRECTED),
        ({"history": [ASK, BAD], "prompt": [ASK, BAD, AGAIN], "completion": "Noon."}, CORRECTED),
        ({"prompt": [ASK], "completion": [ASK, GOOD]}, ANSWERED),
        ({"prompt": "When?", "completion": "Noon.", "messages": [ASK, GOOD]}, ANSWERED),
        ({"prompt": "\n\nHuman: When?\n\nAssistant:", "completion": " Noon."}, ANSWERED),
        ({"system_prompt": "Be dry.", "messages": [ASK, GOOD]}, TOLD + ANSWERED),
        (
            {"instruction": "When?", "context": "High tide", "output": "Noon."},
            ANSWERED.replace("?", "?\n\nHigh tide"),
        ),
    ],
)
def test_every_turn_of_a_row_comes_once(row, expected):
    assert texts(row) == [expected]


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        (ASKED, "Noon.<|e|>\n"),
        (ASKED, "Noon."),
        ("user>When?<|e|>", "assistant>Noon.<|e|>"),
        ("When?", "Noon.<|e|>"),
        ("When?", "Noon.<|endoftext|>"),
    ],
)
@pytest.mark.parametrize("keep", [False, True])
def test_a_prompt_that_is_formatted_already_gets_the_template_once(prompt, answer, keep):
    row = {"prompt": prompt, "completion": answer}
    assert texts(row, keep_special_tokens=keep) == [ANSWERED]
    plain = prepared([{"messages": [ASK, GOOD]}]).fingerprint()
    assert prepared([row], keep_special_tokens=keep).fingerprint() == plain


@pytest.mark.parametrize("name", ["llama3", "qwen2_5", "qwen3", "gemma", "glm5", "gemma4_v6"])
def test_a_real_template_s_formatted_prompt_is_kept_and_its_answer_is_learnt(name):
    tokenizer = tokenizer_of(name)
    prompt = tokenizer.apply_chat_template([ASK], tokenize=False, add_generation_prompt=True)
    ids, trained, _ = ChatEncoder(tokenizer).encode(Conversation([said("user", prompt), GOOD]))
    assert ids[: trained.argmax()] == tokenizer.encode(prompt)
    assert tokenizer.decode(ids[trained.argmax() : -1]) == "Noon."
    assert ids[-1] in tokenizer.all_special_ids


def test_a_formatted_prompt_beside_other_turns_is_refused():
    with pytest.raises(UserError, match="has been through a chat template already"):
        texts({"system": "Be dry.", "prompt": ASKED, "completion": "Noon."})


def test_both_sides_of_a_formatted_pair_get_it_once():
    row = {"prompt": ASKED, "chosen": "Noon.<|e|>", "rejected": "Never.<|e|>"}
    assert texts(row) == [ANSWERED]
    held = {"prompt": "So?", "chosen": "Yes.", "rejected": "No."}
    prepared([held], file="held.jsonl")
    plain = {"prompt": "When?", "chosen": "Noon.", "rejected": "Never."}
    formatted, expected = (prepared([r], pairs=True, val="held.jsonl") for r in (row, plain))
    assert formatted.fingerprint() == expected.fingerprint()


@pytest.mark.parametrize("prompt", ["<|im_start|>user\nWhen?<|im_end|>", "<s>[INST] When? [/INST]"])
def test_a_prompt_in_another_template_is_refused(prompt):
    with pytest.raises(UserError, match=r"line 1: .* has been through a chat template already"):
        texts({"prompt": prompt, "completion": "Noon."})


@pytest.mark.parametrize("text", ["<|e|>a", "a<|e|>b<|e|>", "a\n<|e|>\nb"])
def test_text_that_is_formatted_already_has_its_special_tokens(text):
    corpus = prepared([{"text": text}])
    assert corpus.train["data"].tokens[1:].tolist() == corpus.tokenizer.encode(text)


def test_an_answer_gets_the_end_token_if_the_template_gives_it_none():
    [text] = texts({"messages": [ASK, GOOD]}, source=template(end=";"))
    assert text == "user>When?;assistant>«Noon.;<|endoftext|>»"
