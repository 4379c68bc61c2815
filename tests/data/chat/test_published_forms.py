"""Rows as datasets have them. Each test spells the text, with brackets around what is scored."""

import json

import pytest

from moe_train import UserError
from moe_train.cli import main
from moe_train.data.chat.encoder import ChatEncoder
from tests.support.chats import (
    AGAIN,
    ANSWERED,
    ASK,
    ASKED,
    BAD,
    CALLED,
    CALLS,
    CORRECTED,
    FUNCTION,
    GOOD,
    PORT,
    RESULT,
    USUAL,
    calls,
    prepared,
    shared,
    template,
    texts,
)
from tests.support.templates import said, tokenizer_for

FORMS = {
    "Alpaca": (
        {"instruction": "When?", "input": "High tide", "output": "Noon."},
        "user>When?\n\nHigh tide<|e|>assistant>«Noon.<|e|>»",
    ),
    "Alpaca without input": ({"instruction": "When?", "input": "", "output": "Noon."}, ANSWERED),
    "Alpaca with history": (
        {"instruction": "Really?", "output": "Yes.", "history": [["When?", "Noon."]]},
        ANSWERED + "user>Really?<|e|>assistant>«Yes.<|e|>»",
    ),
    "a system column": (
        {"system": "Be dry.", "conversations": shared(("human", "When?"), ("gpt", "Noon."))},
        "system>Be dry.<|e|>" + ANSWERED,
    ),
    "a system column that repeats the turn": (
        {"system": "Be dry.", "messages": [said("system", "Be dry."), ASK, GOOD]},
        "system>Be dry.<|e|>" + ANSWERED,
    ),
    "ShareGPT with a call": (
        {
            "conversations": shared(
                ("human", "When?"),
                ("function_call", json.dumps({"name": "tide", "arguments": PORT})),
                ("observation", "12:04"),
                ("gpt", "Noon."),
            ),
            "tools": json.dumps([{"name": "tide"}]),
        },
        "has tide;" + CALLED,
    ),
    "OpenAI's function_call": (
        {
            "messages": [
                ASK,
                said("assistant", None, function_call=FUNCTION),
                said("function", "12:04", name="tide"),
                GOOD,
            ],
            "functions": [{"name": "tide"}],
        },
        "has tide;" + CALLED,
    ),
    "OpenAI's tool_calls": ({"messages": [ASK, calls(json.dumps(PORT)), RESULT, GOOD]}, CALLED),
    "OpenAI's Responses items": (
        {
            "messages": [
                said("user", [{"type": "input_text", "text": "When?"}]),
                {"type": "function_call", "call_id": "c", **FUNCTION},
                {"type": "function_call_output", "call_id": "c", "output": "12:04"},
                GOOD,
            ]
        },
        CALLED,
    ),
    "arguments as an object": ({"messages": [ASK, calls(PORT), RESULT, GOOD]}, CALLED),
    "a preference after a conversation": (
        {"messages": [ASK, BAD, AGAIN], "chosen": GOOD, "rejected": said("assistant", "No.")},
        CORRECTED,
    ),
    "a preference of texts": ({"prompt": "When?", "chosen": "Noon.", "rejected": "No."}, ANSWERED),
    "a preference that repeats its prompt": (
        {"chosen": [ASK, BAD, AGAIN, GOOD], "rejected": [ASK, BAD, AGAIN, BAD]},
        CORRECTED,
    ),
    "OpenAI's preference": (
        {"input": {"messages": [ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        ANSWERED,
    ),
    "a mark for each turn": (
        {"messages": [ASK, BAD, AGAIN, GOOD], "loss_mask": [0, 0, 0, 1]},
        CORRECTED,
    ),
    "labels": ({"input_ids": [*b"ab:cd"], "labels": [-100] * 3 + [*b"cd"]}, "ab:«cd»"),
    "a completion mask and padding": (
        {
            "input_ids": [*b"ab:c."],
            "completion_mask": [0, 0, 0, 1, 1],
            "attention_mask": [1, 1, 1, 1, 0],
        },
        "ab:«c»",
    ),
    "ids alone": ({"input_ids": [*b"abc"]}, "a«bc»"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_published_form_is_read_as_its_authors_mean_it(form):
    row, expected = FORMS[form]
    assert texts(row) == [expected]


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": "false"}, {"mask": True}],
    ids=str,
)
def test_a_marked_turn_is_context_and_a_marked_row_is_left_out(mark, caplog):
    assert texts({"messages": [ASK, BAD | mark, AGAIN, GOOD]}) == [CORRECTED]
    assert texts({"messages": [ASK, BAD], **mark}, {"messages": [ASK, GOOD]}) == [ANSWERED]
    assert "1 row(s) are marked as not to be learnt" in caplog.text


def test_an_undesirable_completion_is_left_out_and_a_class_is_not_taken_for_that_mark():
    good, bad = ({"prompt": "When?", "completion": text} for text in ("Noon.", "Never."))
    assert texts(good | {"label": True}, bad | {"label": False}) == [ANSWERED]
    with pytest.raises(UserError, match="line 1: label is 0, which may be a class"):
        texts(good | {"label": 0})
    assert texts(good | {"label": 0}, rename={"label": None}) == [ANSWERED]


def test_other_names_are_mapped_onto_ours():
    row = {"Dialog": [{"who": "client", "says": "When?"}, {"who": "clerk", "says": "Noon."}]}
    names = {"dialog": "messages", "who": "role", "says": "content", "client": "user"}
    with pytest.raises(UserError, match=r"turn 2: the role is 'clerk'.*data.rename.clerk="):
        texts(row, rename=names)
    assert texts(row, rename=names | {"clerk": "assistant"}) == [ANSWERED]
    assert texts({"q": "When?", "a": "Noon."}, rename={"q": "prompt", "a": "completion"}) == [
        ANSWERED
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [ASK, GOOD], "images": ["chart.png"]}, "it has 'images'"),
        ({"messages": [said("user", [{"type": "image_url"}]), GOOD]}, "of type 'image_url'"),
        ({"chosen": "Noon.", "rejected": "No."}, "the chosen answer needs a prompt"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "do not shift them"),
        ({"input_ids": [1, 2], "labels": [1]}, "labels has 1 values"),
        ({"input_ids": [1, 5000]}, "input_ids holds 5000"),
    ],
)
def test_a_row_that_would_teach_the_wrong_thing_is_refused(row, cause):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1.*{cause}"):
        texts(row)


def test_parquet_adds_no_null_to_a_call_from_the_calls_of_other_rows():
    rows = [{"messages": [ASK, calls(arguments)]} for arguments in (PORT, {"day": 3})]
    expected = [ASKED + f"«tide({text})<|e|>»" for text in ('{"day": 3}', '{"port": "Brest"}')]
    assert texts(*rows, file="rows.parquet") == expected


TEMPLATES = {
    "wants arguments as a string": (
        template(calls=CALLS.replace("ARGUMENTS", "'' + c.function.arguments")),
        [ASK, calls(PORT), RESULT, GOOD],
        CALLED,
    ),
    "has no place for a system turn": (
        template("messages if m.role != 'system'"),
        [said("system", "Be dry."), ASK, GOOD],
        ANSWERED.replace("When?", "Be dry.\n\nWhen?"),
    ),
    "always ends with a header": (
        template(after="assistant>"),
        [ASK, GOOD],
        ANSWERED + "assistant",
    ),
    "puts a result inside the turn": (
        template(
            "messages if m.role != 'tool'",
            CALLS + "{{ ' gave ' + messages[2].content + '; ' if m.tool_calls and messages[2] }}",
        ),
        [ASK, calls(PORT, words="So:"), RESULT, GOOD],
        ASKED + '«tide({"port": "Brest"})» gave 12:04; «So:<|e|>»assistant>«Noon.<|e|>»',
    ),
    "ends a turn with the next role's token": (
        "{% for m in messages %}{{ {'user': '<|u|>', 'tool': '<|t|>'}.get(m.role, '<|a|>') }}"
        + CALLS.replace("ARGUMENTS", "c.function.arguments.port")
        + "{{ m.content }}{% endfor %}{{ '<|a|>' if add_generation_prompt }}",
        [ASK, calls(PORT)],
        "<|u|>When?<|a|>«tide(Brest)<|t|>»",
    ),
}


@pytest.mark.parametrize("habit", TEMPLATES)
def test_a_template_s_habit_changes_neither_what_is_shown_nor_what_is_scored(habit):
    source, messages, expected = TEMPLATES[habit]
    assert texts({"messages": messages}, source=source) == [expected]


@pytest.mark.parametrize(
    ("source", "lost"),
    [
        (template(calls=CALLS.replace("or []", "or [] if c == m.tool_calls[0]")), "call of 'tide'"),
        (template("messages if m.role != 'tool'"), "its tool turn '12:04'"),
        (template(calls=CALLS.replace("ARGUMENTS", "''")), "the arguments of its call"),
    ],
)
def test_a_conversation_that_the_template_would_not_show_whole_is_refused(source, lost, caplog):
    both = calls(PORT, {"port": "Cork"})
    rows = {"messages": [ASK, GOOD]}, {"messages": [ASK, both, RESULT, RESULT, GOOD]}
    with pytest.raises(UserError, match=f"line 2: .*{lost}"):
        texts(*rows, source=source)
    assert texts(*rows, source=source, drop_unrenderable=True) == [ANSWERED]
    assert "1 conversation(s) are left out" in caplog.text


def test_text_that_a_template_drops_by_design_is_counted(caplog):
    source = USUAL.replace("m.content", "m.content if not m.tool_calls")
    turns = [ASK, calls(PORT, words="Wait."), RESULT, GOOD | {"reasoning_content": "Hm."}]
    assert texts({"messages": turns}, source=source) == [CALLED]
    assert "1 conversation(s) lose the words beside a call" in caplog.text
    assert "1 conversation(s) lose reasoning" in caplog.text


def test_the_model_stops_after_a_call_as_after_an_answer():
    tokenizer = tokenizer_for(template(end="{{ '<|c|>' if m.tool_calls else '<|e|>' }}"))
    assert tokenizer.decode(ChatEncoder(tokenizer).stop_tokens()) == "<|e|><|c|>"


def test_a_row_s_template_variables_come_before_the_config_s_which_stay_with_the_tokenizer():
    source, row = template(before="{{ pace | default('slow') }};"), {"messages": [ASK, GOOD]}
    own = row | {"chat_template_kwargs": {"pace": "own"}}
    assert texts(row, own, source=source) == ["own;" + ANSWERED, "slow;" + ANSWERED]
    given = {"source": source, "chat_template_kwargs": {"pace": "fast"}}
    assert texts(row, own, **given) == ["fast;" + ANSWERED, "own;" + ANSWERED]
    tokenizer = prepared([row], **given).tokenizer
    assert tokenizer.apply_chat_template([ASK], tokenize=False).startswith("fast;")
    with pytest.raises(UserError, match=r"chat_template_kwargs\.pase has no effect"):
        texts(row, source=source, chat_template_kwargs={"pase": "fast"})


@pytest.mark.parametrize("keep", [False, True])
def test_text_that_mentions_a_special_token_has_that_token_only_on_request(keep, caplog):
    corpus = prepared([{"text": "A turn has <|e|> at its end."}], keep_special_tokens=keep)
    assert (corpus.tokenizer.convert_tokens_to_ids("<|e|>") in corpus.train["data"].tokens) == keep
    assert ("data.keep_special_tokens=true" in caplog.text) != keep


def test_the_form_and_the_unused_fields_are_named(quick, capsys):
    rows = [{"instruction": f"Day {n}?", "output": "Noon.", "origin": "log"} for n in range(30)]
    prepared(rows)
    for command in ("data", "train"):
        assert main([command, *quick, "data.train=rows.jsonl", "train.steps=1"]) == 0
        assert "Alpaca (30); fields not used: origin" in " ".join(capsys.readouterr().out.split())


def test_the_work_grows_with_the_turns_and_not_with_their_square(monkeypatch):
    tokenizer, rendered = tokenizer_for(USUAL), []
    render = type(tokenizer).apply_chat_template

    def counting(self, messages, **options):
        rendered.append(len(messages))
        return render(self, messages, **options)

    monkeypatch.setattr(type(tokenizer), "apply_chat_template", counting)
    prepared([{"messages": [ASK, GOOD] * 200}])
    assert 400 < sum(rendered) < 10 * 400
