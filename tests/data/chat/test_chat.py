import csv
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import moe_train
from moe_train import UserError
from moe_train.cli import main
from moe_train.data.chat.encoder import ChatEncoder
from moe_train.data.chat.lengths import report_losses, sources_of
from moe_train.data.chat.template import PLAIN_TEMPLATE, Chat, ChatTemplate
from moe_train.data.corpus import prepare_corpus
from moe_train.data.packing import pack
from moe_train.data.readers.conversation import Conversation
from moe_train.data.tokenizer import named_tokenizer

PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TURN = "<|start|>{{ m.role }}\n{{ CONTENT }}<|end|>{{ '\n' }}"
TEMPLATES = {
    "chatml": "{% for m in messages %}"
    + TURN.replace("CONTENT", "m.content")
    + "{% endfor %}"
    + PROMPT,
    # The last turn alone gets a block for reasoning.
    "thinking": "{% for m in messages %}"
    + TURN.replace("CONTENT", "('(hm)' if loop.last and m.role == 'assistant' else '') + m.content")
    + "{% endfor %}"
    + PROMPT,
    "brackets": "{% for m in messages %}{{ '[Q] ' + m.content + ' [A]' if m.role == 'user' "
    "else ' ' + m.content | trim + ' <|end|>' }}{% endfor %}",
    # The next role's token ends a turn.
    "open": "{% for m in messages %}{{ '<|end|>' if m.role == 'user' else '<|start|>' }}"
    "{{ m.content }}{% endfor %}{{ '<|start|>' * add_generation_prompt }}",
    # Reasoning shows only after the last question, and the last turn has an end of its own.
    "agent": "{% for m in messages %}<|start|>{{ m.role }}:{% if m.reasoning and 'user' not in "
    "messages[loop.index0:] | map(attribute='role') %}({{ m.reasoning }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    "{{ '<|endoftext|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    "{{ '<|start|>assistant:' * add_generation_prompt }}",
    "plain": PLAIN_TEMPLATE,
}


def chat_tokenizer(template="chatml"):
    tokenizer = named_tokenizer("bytes")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>", "<|end|>"]})
    tokenizer.chat_template = TEMPLATES.get(template, template)
    return tokenizer


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


def trained_text(tokenizer, messages):
    ids, trained, _ = ChatEncoder(tokenizer).encode(Conversation(messages))
    return tokenizer.decode([token for token, marked in zip(ids, trained, strict=True) if marked])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("chatml", "a<|end|>東京<|end|>"),
        ("thinking", "a<|end|>(hm)東京<|end|>"),
        ("brackets", " a <|end|> 東京 <|end|>"),
        ("plain", "a<|endoftext|>東京<|endoftext|>"),
    ],
)
def test_the_assistant_s_turns_and_their_end_tokens_are_trained_and_nothing_else(
    template, expected
):
    tokenizer, messages = chat_tokenizer(template), turns("a", "a", "assistant", "東京")
    assert trained_text(tokenizer, messages) == expected
    ids = ChatEncoder(tokenizer).encode(Conversation(messages)).ids
    assert ids == tokenizer.apply_chat_template(messages, return_dict=False)


@given(
    st.lists(
        st.lists(st.sampled_from(["a", " ", "\n", "<|end|>", "<|start|>assistant\n", "é"])).map(
            "".join
        ),
        min_size=2,
        max_size=5,
    )
)
def test_whatever_the_turns_say_they_stay_text(contents):
    contents = [f"'{text}'" if "<|" in text else text for text in contents]  # else it is formatted
    tokenizer = chat_tokenizer()
    assert trained_text(tokenizer, turns(*contents)) == "".join(
        f"{c}<|end|>" for c in contents[1::2]
    )
    ids = ChatEncoder(tokenizer).encode(Conversation(turns(*contents))).ids
    assert ids.count(tokenizer.convert_tokens_to_ids("<|end|>")) == len(contents)


def test_a_turn_that_only_the_next_role_ends_learns_that_token():
    assert trained_text(chat_tokenizer("open"), turns("q", "a", "r", "b")) == "a<|end|>b<|end|>"


@pytest.mark.parametrize("result", ["42", "unlike anything before"])
def test_a_tool_s_result_is_not_trained_though_the_template_hides_old_reasoning(result):
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    calling = {"role": "assistant", "content": "", "reasoning": "hm", "tool_calls": [call]}
    messages = [
        *turns("Is it 42?"),
        calling,
        {"role": "tool", "content": result},
        *turns("", "Yes", "Sure?", "Yes")[1:],
    ]
    expected = '{"name": "f", "arguments": {"x": 1}}<|end|>Yes<|end|>Yes<|endoftext|>'
    assert trained_text(chat_tokenizer("agent"), messages) == expected
    with pytest.raises(UserError, match="leaves out its call of 'fetch'"):
        trained_text(
            chat_tokenizer("chatml"),
            [
                *messages[:1],
                calling | {"tool_calls": [{"function": {"name": "fetch", "arguments": {}}}]},
            ],
        )


@pytest.mark.parametrize(("template", "token"), [("agent", "<|endoftext|>"), ("open", "<|end|>")])
def test_the_model_is_to_stop_at_what_ends_a_last_turn(template, token):
    tokenizer = chat_tokenizer(template)
    assert tokenizer.decode(ChatEncoder(tokenizer).stop_tokens()[:1]) == token


def test_a_template_s_date_never_changes():
    chat = ChatTemplate(chat_tokenizer("{{ strftime_now('%Y-%m-%d') }}"))
    assert chat.render(Chat(turns("q"))) == "2025-01-01"


PAIRS = [(f"What is {n} and {n}?", f"It is {2 * n},\nI think.") for n in range(40)]
FORMS = {
    "messages": lambda q, a: {"id": 1, "messages": turns(q, a)},
    "sharegpt": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
    },
    "parts": lambda q, a: {"Messages": turns([{"type": "text", "text": q}], a), "text": None},
    "pairs": lambda q, a: {"prompt": q, "completion": a},
    "lists": lambda q, a: {"prompt": turns(q), "completion": turns(q, a)[1:]},
}


def write(rows, name="chats.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def corpus_of(path, seq_len=128, template="chatml", **data):
    config = moe_train.load_config({"data": {"train": path, "seq_len": seq_len, **data}})
    settings = config.data
    corpus = prepare_corpus(settings, chat_tokenizer(template))
    report_losses(sources_of(corpus, settings), settings.seq_len)
    return corpus


def documents_in(corpus, seq_len=128):
    """Each one's input and trained text, from the rows that training would get."""
    found = []
    for store in [*corpus.train.values(), *corpus.val.values()]:
        batch = pack([(store, row) for row in range(store.row_count(seq_len))], seq_len)
        starts = (batch.position_ids[batch.valid] == 0).nonzero()[1:, 0]
        for ids, targets in zip(
            *(x[batch.valid].tensor_split(starts) for x in batch[:2]), strict=True
        ):
            found.append(tuple(map(corpus.tokenizer.decode, (ids, targets[targets >= 0]))))
    return sorted(found)


EXPECTED = sorted(
    (f"<|start|>user\n{q}<|end|>\n<|start|>assistant\n{a}<|end|>", f"{a}<|end|>") for q, a in PAIRS
)


@pytest.mark.parametrize("container", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_whole_conversations_in_rows_of_their_own_positions(form, container):
    rows = [FORMS[form](*pair) for pair in PAIRS]
    name = write(rows)
    if container == "parquet" and form != "parts":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name := "chats.parquet")
    if container == "csv" and form != "lists":
        with Path(name := "chats.csv").open("w", newline="") as file:
            cells = (
                [json.dumps(v) if isinstance(v, list) else v for v in row.values()] for row in rows
            )
            csv.writer(file).writerows([rows[0], *cells])
    corpus = corpus_of(name)
    assert documents_in(corpus) == EXPECTED
    assert corpus.train["data"].row_count(128) == 20  # two fit in a row


def test_text_and_chats_can_share_a_file_and_a_prompt_s_own_answers_are_context():
    rows = [{"text": "x" * 100}, {"prompt": turns("q", "old", "again"), "completion": "new"}]
    held_out = write([{"text": "y"}], "val.jsonl")
    trained = [text for _, text in documents_in(corpus_of(write(rows), 64, val=held_out), 64)]
    assert sorted(trained) == ["new<|end|>", "x" * 36 + "<|endoftext|>", "x" * 64, "y<|endoftext|>"]


def test_conversations_that_lose_their_labels_or_their_end_are_counted(caplog):
    odd = [turns("q" * 200, "a"), turns("r" * 200, "b"), turns("q", "a" * 200), turns("alone")]
    rows = [{"messages": messages} for messages in odd] + [FORMS["pairs"](*pair) for pair in PAIRS]
    store = corpus_of(write(rows), val=write([FORMS["pairs"]("q", "a")], "val.jsonl")).train["data"]
    assert "2 of 44 conversation(s) have no assistant token in data.seq_len=128" in caplog.text
    assert "1 of 44 conversation(s) are longer" in caplog.text
    assert "1 of 44 conversation(s) have no assistant turn" in caplog.text
    batch = pack([(store, row) for row in range(store.row_count(128))], 128)
    assert (batch.targets >= 0).sum() == store.packing(128).labels


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"messages": turns("q" * 200, "a")}, {}, "has no token to learn from"),
        ({"messages": turns("no answer")}, {}, "have no assistant turn"),
        (
            {"messages": [{"role": "wizard", "content": "x"}]},
            {},
            "line 1, turn 1: the role is 'wizard'",
        ),
        ({"messages": turns("q", 7)}, {}, "line 1, turn 2: the content must be text"),
        ({"messages": ["q", "a"]}, {}, "line 1: expected a list of turns"),
        ({"messages": turns("q", "\ud83d")}, {}, "half of a surrogate pair"),
        ({"prompt": "q", "completion": None}, {}, "line 1: completion must be text"),
        ({"prompt": "q"}, {}, "the fields found are 'prompt'"),
        (
            {"messages": turns("q", "a")},
            {"template": "{{ raise_exception('odd roles') }}"},
            "odd roles",
        ),
        (
            {"messages": turns("q", "a")},
            {"chat_template": "absent.jinja"},
            "cannot read absent.jinja",
        ),
    ],
)
def test_bad_chats_are_refused_with_the_cause(row, options, cause):
    with pytest.raises(UserError) as error:
        corpus_of(write([row]), val=write([FORMS["pairs"]("v", "w")], "val.jsonl"), **options)
    assert cause in str(error.value)


def test_an_empty_template_file_is_not_taken_for_none():
    Path("empty.jinja").write_text("")
    with pytest.raises(UserError, match=r"empty\.jinja is empty"):
        corpus_of(write([FORMS["pairs"](*pair) for pair in PAIRS]), chat_template="empty.jinja")


def test_the_data_command_shows_statistics_and_a_step_s_rows(capsys):
    chat_tokenizer().save_pretrained("tokenizer")
    name = write([FORMS["messages"](*pair) for pair in PAIRS])
    settings = f"data={{train: {name}, tokenizer: tokenizer}}", "train.batch_size=3"
    assert main(["data", *settings, "--step", "2"]) == 0
    out = capsys.readouterr().out
    assert out.splitlines()[1].split()[:3] == ["train", "data", "39"]
    assert out.count("Row ") == 3
    assert r"<|start|>assistant\n[[It is " in out
    assert out.count(r",\nI think.<|end|>]]") in (5, 6)
    assert (
        moe_train.describe_data(None, *settings, step=1).rows
        != moe_train.describe_data(None, *settings, step=2).rows
    )


def test_a_chat_model_learns_to_stop_and_exports_its_template(quick):
    chat_tokenizer().save_pretrained("tokenizer")
    name = write([{"messages": turns(f"say {n}", "ok")} for n in range(60)])
    own = f"data.train={name}", "data={tokenizer: tokenizer, seq_len: 64}", "log.sample_tokens=4"
    sizes = [setting for setting in quick if "vocab_size" not in setting]
    run = moe_train.train(None, *sizes, *own, "train.steps=40", "optim.lr=0.03")
    assert moe_train.generate(run.dir, "say 99", chat=True, temperature=0) == "ok"
    moe_train.export(run.dir, "out")
    chat = transformers.pipeline("text-generation", "out")
    assert chat(turns("say 7"), do_sample=False)[0]["generated_text"][-1]["content"] == "ok"


def test_a_tokenizer_without_a_template_gets_a_plain_one_and_says_so(quick, caplog):
    name = write([FORMS["pairs"](*pair) for pair in PAIRS])
    run = moe_train.train(None, *quick, f"data.train={name}", "data.seq_len=64")
    assert "has no chat template, so a plain one is used" in caplog.text
    assert moe_train.load_tokenizer(run.dir).chat_template == PLAIN_TEMPLATE
