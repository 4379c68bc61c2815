"""Whatever the input, a result or a clear error. And past the limits, a refusal."""

import copy
import gzip
import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_train
from moe_train import UserError, limits
from moe_train.cli import main
from moe_train.config.deepspeed_file import read_deepspeed
from moe_train.config.loader import PRESETS
from moe_train.config.validation import schema_keys
from moe_train.data.corpus import prepare_corpus
from moe_train.data.readers.conversation import Conversation
from moe_train.data.readers.formats import ReadOptions, read_file
from moe_train.data.readers.rows import RowReader
from tests.support import events

WORDS = [
    "0",
    "1",
    "-1",
    "3",
    "0.5",
    "1e400",
    "1e9",
    "nan",
    "true",
    "null",
    "auto",
    "events",
    "heads",
    "bits",
    "hash",
    "a",
    "\0",
    "\ud800",
    "!!int x",
    "&a [*a]",
    "é",
]
SCALARS = st.sampled_from(WORDS) | st.text(max_size=4)
KEYS = st.sampled_from(sorted(schema_keys()))
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.builds(
            lambda key, value: f"{{{key.rpartition('.')[2]}: {value}}}", KEYS | inner, inner
        )
    ),
    max_leaves=4,
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2**70)
    | st.floats()
    | st.sampled_from(["", "a", "user", "../x"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["text", "role", "content", "messages", "tools"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)


@settings(max_examples=600)
@given(
    st.sampled_from(sorted(PRESETS)),
    st.lists(st.builds("{}={}".format, KEYS | SCALARS, VALUES), min_size=1, max_size=2),
)
def test_overrides(preset, overrides):
    try:
        config = moe_train.load_config(preset, *overrides)
    except UserError as error:
        assert str(error)  # noqa: PT017
    else:
        assert (
            moe_train.load_config(config.model_dump(mode="json")).model_dump()
            == config.model_dump()
        )


def parquet_of(table):
    pq.write_table(pa.table(table), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


ROWS = b'{"text": "one"}\n{"messages": [{"role": "assistant", "content": "b"}]}\n'
SAMPLES = [
    ("a.jsonl", ROWS),
    ("a.json", b'[{"text": "one"},\n "two"]'),
    ("a.csv", b'Title\n\nid;text\n1;"a ""b""\nc"\n2;d\n'),
    ("a.txt", "some text\n".encode("utf-16")),
    ("a.jsonl.gz", gzip.compress(ROWS, mtime=0)),
    ("a.zst", zstandard.compress(ROWS)),
    ("a.parquet", parquet_of({"text": ["one", None]})),
]
EDITS = st.lists(
    st.tuples(
        st.integers(0, 10**4),
        st.integers(0, 3),
        st.binary(max_size=2) | st.sampled_from([b'"', b",", b"\n", b"{", b"\0"]),
    ),
    max_size=3,
)


def edited(content, edits):
    for place, removed, added in edits:
        at = place % (len(content) + 1)
        content = content[:at] + added + content[at + removed :]
    return content


def read(name, content):
    Path(name).write_bytes(content)
    documents = read_file(Path(name), ReadOptions("auto", "utf-8", "auto"), RowReader("text"))
    return [
        document if isinstance(document, Conversation) else list(document) for document in documents
    ]


@settings(max_examples=600)
@given(
    st.builds(
        lambda sample, edits: (sample[0], edited(sample[1], edits)), st.sampled_from(SAMPLES), EDITS
    )
    | JSON.map(lambda row: ("a.jsonl", json.dumps(row).encode()))
)
def test_readers_of_text(file):
    try:
        read(*file)
    except UserError as error:
        assert file[0] in str(error)  # noqa: PT017


TABLE = (
    b"user,time,action,amount,code\n"
    b"a,13/1/2024,x,1.5,7\na,2024-02-01 10:00,y,,\nb,3 Mar 2024,x,2e3,true\n"
)
COLUMNS = {
    "user": ["a", "a"],
    "time": [1, 2],
    "action": [b"x", None],
    "amount": [0.5, 1],
    "code": [True, None],
}


@settings(max_examples=100)
@given(st.sampled_from([TABLE, parquet_of(COLUMNS)]), EDITS)
def test_readers_of_events(content, edits):
    Path("table").write_bytes(edited(content, edits))
    try:
        corpus = prepare_corpus(
            moe_train.load_config(None, events.SETTINGS, "data.train=table").data
        )
    except UserError as error:
        assert "table" in str(error)  # noqa: PT017
    else:
        assert corpus.val["data"].row_count(8)


def places_in(value, path=()):
    inner = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    return [path, *(place for key, item in inner for place in places_in(item, (*path, key)))]


@pytest.fixture
def run(finished_run):
    return shutil.copytree(finished_run.dir, Path("run"))


@settings(max_examples=100)
@given(data=st.data())
def test_manifests(run, finished_run, data):
    """With a checksum, any change is noticed. Without one, it is still no traceback."""
    original = json.loads((finished_run.dir / "checkpoints/step-000006/manifest.json").read_text())
    holder = manifest = copy.deepcopy(original)
    section = data.draw(st.sampled_from(sorted(original.keys() - {"sha256"})))
    *path, last = data.draw(st.sampled_from(places_in(original[section], (section,))))
    for key in path:
        holder = holder[key]
    holder[last] = data.draw(JSON)
    folder = run / "checkpoints/step-000006"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    if json.dumps(manifest) != json.dumps(original):
        with pytest.raises(UserError, match=r"is damaged|upgrade"):
            moe_train.load_model(folder)
    del manifest["sha256"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with suppress(UserError):
        moe_train.load_model(folder)


ALIASES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: " + "[" * 40 + "]" * 40, "32 levels"),
        ("a: " + "[" * 5000, "32 levels"),
        ("a: &a [*a]", "32 levels"),
        (ALIASES, "200,000 values"),
        ("#" * 2**24 + "\n", "16 MiB"),
        # Refused before its end is read, which is no YAML.
        ("a:\n" + "- b\n" * 250_000 + "]", "200,000 values"),
    ],
    ids=range(6),
)
def test_a_config_past_the_limits_is_refused(text, cause):
    Path("big.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        moe_train.load_config("big.yaml")


def test_so_are_overrides_mappings_and_deepspeed_files():
    endless = {}
    endless["model"] = endless
    Path("deep.json").write_text('{"a":' * 100_000)
    for load in (
        lambda: moe_train.load_config(None, "a." * 5000 + "b=1"),
        lambda: moe_train.load_config(endless),
        lambda: read_deepspeed("deep.json"),
    ):
        with pytest.raises(UserError, match="32 levels"):
            load()


def test_a_long_override_is_refused_before_its_end_and_a_long_value_is_not_quoted_whole():
    with pytest.raises(UserError, match="200,000 values"):
        moe_train.load_config(None, "data.train=[" + "a," * 250_000 + "}]")
    with pytest.raises(UserError, match=r"^optim.lr must be .{,300}$"):
        moe_train.load_config(None, "optim.lr=" + "a" * 100_000)


def test_a_grid_too_large_to_list_is_refused():
    keys = "optim.lr", "balance.z", "balance.load", "train.clip", "optim.weight_decay"
    with pytest.raises(UserError, match="10,000,000,000 configs"):
        moe_train.sweep(vary=dict.fromkeys(keys, range(100)))


@pytest.mark.parametrize("command", ["train", "plan", "data", "verify", "bench step"])
@pytest.mark.parametrize(
    "size",
    [
        "model.layers=1000000",
        "model.moe.experts=100000000",
        "model.head_size=10000000000",
        "data.seq_len=1000000000",
        "data.vocab_size=10000000000",
    ],
)
def test_a_size_that_could_not_even_be_described_is_refused(command, size, capsys):
    assert main([*command.split(), size]) == 2
    assert re.search(f"{size.partition('=')[0]} .* over the limit", capsys.readouterr().err)


LONG = {
    "a.jsonl": lambda text: json.dumps({"text": text}).encode(),
    "a.json": lambda text: json.dumps([{"text": text}], indent=1).encode(),
    "a.csv": lambda text: f'id,text\n1,"{text}"\n'.encode(),
    "a.parquet": lambda text: parquet_of({"text": [text]}),
}


@pytest.mark.parametrize("name", LONG)
def test_a_row_past_the_limit_is_refused_but_a_text_file_has_none(name, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARS", 100_000)
    assert read(name, LONG[name]("ab\n" * 20_000)) == [["ab\n" * 20_000]]
    with pytest.raises(UserError, match="over 100,000 characters"):
        read(name, LONG[name]("ab\n" * 200_000))
    assert read("a.txt", b"a" * 200_000) == [["a" * 200_000]]


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_an_archive_that_expands_without_end_is_refused(compress):
    with pytest.raises(UserError, match="over 500 times its size"):
        read("a.txt", compress(b"a" * 2**22) * 1000)
