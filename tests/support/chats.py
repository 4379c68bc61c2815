"""Small chats, and the text that training gets of rows, with «» around what is scored."""

import csv
import json
from itertools import groupby
from pathlib import Path

import pyarrow
import pyarrow.parquet

from moe_train.config.data import DataConfig
from moe_train.data.corpus import prepare_corpus
from tests.support.templates import said, tokenizer_for

CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ ARGUMENTS }}){% endfor %}"
PROMPT = "{{ 'assistant>' if add_generation_prompt }}"


def template(turns="messages", calls=CALLS, end="<|e|>", before="", after=PROMPT):
    calls = calls.replace("ARGUMENTS", "c.function.arguments | tojson")
    turn = "{{ m.role }}>" + calls + "{{ m.content }}" + end
    return before + "{% for m in " + turns + " %}" + turn + "{% endfor %}" + after


USUAL = template(before="{% for t in tools or [] %}has {{ t.function.name }};{% endfor %}")


def prepared(rows, source=USUAL, file="rows.jsonl", **data):
    if file.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    elif file.endswith(".csv"):
        with Path(file).open("w", newline="") as table:
            csv.writer(table).writerows([rows[0], *(row.values() for row in rows)])
    else:
        Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("val.txt").write_text("held out")
    data = DataConfig.model_validate({"train": file, "val": "val.txt", **data})
    return prepare_corpus(data, tokenizer_for(source))


def texts(*rows, **options):
    corpus = prepared(rows, **options)
    store, found = corpus.train["data"], []
    for ids, targets, _ in (p for n in range(store.row_count(256)) for p in store.row(n, 256)):
        scored = [False, *(targets >= 0)]
        tokens = [*ids, *targets[-1:][targets[-1:] >= 0]]
        runs = groupby(zip(tokens, scored, strict=False), key=lambda pair: pair[1])
        spelt = ((mark, corpus.tokenizer.decode([t for t, _ in run])) for mark, run in runs)
        found.append("".join(f"«{text}»" if mark else text for mark, text in spelt))
    return sorted(found)


def call(arguments, name="tide"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calls(*arguments, words=""):
    return said("assistant", words, tool_calls=[*map(call, arguments)])


def shared(*pairs):
    return [{"from": speaker, "value": text} for speaker, text in pairs]


ASK, GOOD, BAD = said("user", "When?"), said("assistant", "Noon."), said("assistant", "Never.")
AGAIN, RESULT, PORT = said("user", "Really?"), said("tool", "12:04"), {"port": "Brest"}
ASKED, ANSWERED = "user>When?<|e|>assistant>", "user>When?<|e|>assistant>«Noon.<|e|>»"
CORRECTED = ASKED + "Never.<|e|>user>Really?<|e|>assistant>«Noon.<|e|>»"
CALLED = ASKED + '«tide({"port": "Brest"})<|e|>»tool>12:04<|e|>assistant>«Noon.<|e|>»'
FUNCTION = {"name": "tide", "arguments": json.dumps(PORT)}
SAYINGS = {"sky": "blue", "mood": "é😀", "clear": "\x1b[2J"}  # what the `chat_run` answers
