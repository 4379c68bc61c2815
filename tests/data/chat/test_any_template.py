"""Generated conversations under generated templates, each piece a word that shows whose it is."""

import json
import re
from itertools import count

from hypothesis import event, given, settings
from hypothesis import strategies as st

from moe_train.data.chat.encoder import ChatEncoder
from moe_train.data.chat.template import Unrenderable
from moe_train.data.readers.conversation import Conversation
from tests.support.templates import said, scored_runs, tokenizer_for

# Each part of a template: the ways to write it that show everything, then those that lose text.
PARTS = {
    "TURNS": (
        ["messages"],
        ["messages if m.role != 'tool'", "messages if m.role != 'system'", "messages[-3:]"],
    ),
    "HEADER": (["<|s|>{{ m.role }}:", "{{ '[' + m.role | upper + '] ' }}", "{{ m.role }}>"], []),
    "WORDS": (
        ["{{ m.content }}", "{{ m.content | trim }}", "{{ m.content | tojson }}"],
        ["{{ m.content if m.role != 'tool' or not loop.previtem.role == 'tool' }}"],
    ),
    "CALLS": (["(m.tool_calls or [])"], ["(m.tool_calls or [])[:1]", "[]"]),
    "CALL": (
        [
            "{{ c.function | tojson }}",
            "{{ c.function.name + '(' + c.function.arguments + ')' }}",
            "{{ c.function.name }} {% for k, v in c.function.arguments.items() %}{{ k }}={{ v }};"
            "{% endfor %}",
        ],
        ["{{ c.function.name }}"],
    ),
    "END": (["<|e|>", "<|e|>{{ '\n' }}", "{{ '<|c|>' if m.tool_calls else '<|e|>' }}"], []),
    "PROMPTING": (["add_generation_prompt", "true"], []),
}
SKELETON = (
    "{% for m in TURNS %}HEADERWORDS{% for c in CALLS %} CALL{% endfor %}END{% endfor %}"
    "{% if PROMPTING %}{% set m = {'role': 'assistant'} %}HEADER{% endif %}"
)


@st.composite
def templates(draw):
    chosen = {name: draw(st.sampled_from(whole)) for name, (whole, _) in PARTS.items()}
    flaws = [(name, way) for name, (_, lossy) in PARTS.items() for way in lossy]
    flaw = draw(st.none() | st.sampled_from(flaws))
    chosen |= dict([flaw] if flaw else [])
    return re.sub("|".join(PARTS), lambda found: chosen[found[0]], SKELETON), bool(flaw)


@st.composite
def conversations(draw):
    numbers = count(100)

    def text(owner):
        before, after = (draw(st.sampled_from(["", " ", "\n", 'é"', "<|e|>"])) for _ in range(2))
        return f"{before}{owner}{next(numbers)}{after}"

    def answer(calls):
        owner = draw(st.sampled_from(["Own", "Own", "Marked"]))
        arguments = [{"at": f"{owner}{next(numbers)}"} for _ in range(calls)]
        spell = draw(st.sampled_from([dict, json.dumps]))
        made = [{"function": {"name": "f", "arguments": spell(own)}} for own in arguments]
        words = text(owner) if not calls or draw(st.booleans()) else ""
        fields = {"tool_calls": made} if calls else {}
        return said("assistant", words, weight=int(owner == "Own"), **fields)

    messages = [said("system", text("Other"))] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        messages.append(said("user", text("Other")))
        for calls in draw(st.lists(st.integers(1, 3), max_size=2)):
            messages += [answer(calls), *(said("tool", text("Other")) for _ in range(calls))]
        messages.append(answer(0))
    return [*messages, said("user", text("Other")), answer(1)] if draw(st.booleans()) else messages


def words_in(text, owners="Own|Other|Marked"):
    return re.findall(rf"(?:{owners})\d+", text)


@settings(max_examples=200)
@given(templates(), conversations())
def test_every_piece_is_shown_or_the_row_refused_and_only_the_assistant_is_scored(made, messages):
    source, is_lossy = made
    tokenizer, given_text = tokenizer_for(source, ["<|s|>", "<|e|>", "<|c|>"]), json.dumps(messages)
    try:
        ids, trained, _ = ChatEncoder(tokenizer).encode(Conversation(messages))
    except Unrenderable:
        event("refused")
        assert is_lossy
        return
    runs = scored_runs(tokenizer, ids, trained)
    assert words_in(tokenizer.decode(ids)) == words_in(given_text)
    assert words_in(" ".join(runs)) == words_in(given_text, "Own")
    assert len(runs) == sum(message.get("weight", 0) for message in messages)
    for run in runs:
        assert run.endswith(("<|e|>", "<|c|>"))
        assert not re.search(r"assistant|user|tool|<\|s\|>", run, re.IGNORECASE)
