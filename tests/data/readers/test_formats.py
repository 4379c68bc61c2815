import csv
import gzip
import io
import json
import os
import random
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from moe_train import UserError, limits
from moe_train.data.readers import json_rows
from moe_train.data.readers.formats import ReadOptions, read_file
from moe_train.data.readers.rows import RowReader

TEXTS = ["plain", 'a "quote", a comma; more', "two\nlines", "café 東京 🙂", "NA", "007"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def parquet(rows=ROWS):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out)
    return out.getvalue()


def read(name, content, text_field="text", **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    options = ReadOptions(**{"format": "auto", "encoding": "utf-8", "quotes": "auto", **options})
    return ["".join(text) for text in read_file(Path(name), options, RowReader(text_field))]


def long_window(content):
    """As `zstd --long=31` writes from a pipe: a frame's sixth byte states its window."""
    packer = zstandard.ZstdCompressor().compressobj()
    frame = packer.compress(content) + packer.flush()
    return frame[:5] + bytes([(31 - 10) << 3]) + frame[6:]


SAME_ROWS = {
    "a.jsonl": JSONL,
    "A.JSONL": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "big-endian.jsonl": f"\ufeff{JSONL}".encode("utf-16-be"),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "no-final-break.jsonl": JSONL.rstrip(),
    "differing-fields.jsonl": "\n".join(
        json.dumps({f"extra{row['id']}": [row], **row}) for row in ROWS
    ),
    "strings.jsonl": "\n".join(map(json.dumps, TEXTS)),
    "escaped-crlf.jsonl": JSONL.replace("\\n", "\\r\\n"),
    "lines.json.gz": gzip.compress(JSONL.encode()),
    "lines.txt": JSONL,
    "no-suffix": gzip.compress(JSONL.encode()),
    "two-frames.jsonl.zst": b"".join(
        zstandard.compress(part) for part in (JSONL.encode()[:40], JSONL.encode()[40:])
    ),
    "long-window.jsonl.zst": long_window(JSONL.encode()),
    "skippable-frame.jsonl.zst": b"P*M\x18\x01\0\0\0x" + zstandard.compress(JSONL.encode()),
    "two-members.jsonl.gz": b"".join(
        gzip.compress(part) for part in (JSONL.encode()[:40], JSONL.encode()[40:])
    ),
    "padded.jsonl.gz": gzip.compress(JSONL.encode()) + bytes(512),
    "nan.json": json.dumps([{"score": float("nan"), "id": 10**30, **row} for row in ROWS]),
    "two-arrays.json": json.dumps(ROWS[:2]) + "\n\ufeff[]" + json.dumps(ROWS[2:]),
    "mixed-endings.csv": table().replace("\n", "\r\n", 2),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "array.txt": json.dumps(ROWS, indent=1),
    "indented-rows.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": table(),
    "excel.CSV": table(delimiter=";").replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode-text.txt": table(delimiter="\t").encode("utf-16"),
    "titled.csv": "Export, June\n\n" + table() + ",\n\n",
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "header-case.csv": table().replace("id,text", "ID,Text "),
    "one-column.csv": table([{"text": text} for text in TEXTS]),
    "a.tsv.gz": gzip.compress(table(delimiter="\t").encode()),
    "a.parquet": parquet(),
    "a.parquet.gz": gzip.compress(parquet()),
    "parquet.bin": parquet(),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_way_of_saving_the_rows_gives_the_same_documents(name):
    assert read(name, SAME_ROWS[name]) == TEXTS


@pytest.mark.parametrize(
    "text", ["[1] A footnote\n", "{braces}\n", "text, and more text\nhere, too\n", "PAR1 is golf\n"]
)
def test_prose_that_resembles_a_format_is_one_document(text):
    assert read("a.txt", text.replace("\n", "\r\n").encode("utf-8-sig")) == [text]


MESSY = {
    "mojibake": "caf\u00c3\u00a9 \u00e2\u20ac\u2122\n" * 40,
    "terminal": "\x1b[31mred\x1b[0m\a ok\n" * 40,
    "short": "ok \u2713\u2713 a",
    "rare scripts": "\u16a0\u16a2 \u13e3\u13b3 \U00010530 \u2d30\n" * 300,
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", MESSY)
def test_messy_text_is_kept_as_it_is(name, encoding):
    assert read("a.txt", MESSY[name].encode(encoding)) == [MESSY[name]]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_utf16_without_its_mark_is_refused_until_it_is_named(name, encoding):
    content = {"a.txt": MESSY["short"], "a.jsonl": JSONL, "a.csv": table()}[name]
    with pytest.raises(UserError, match=f"lacks its byte-order mark.*data.encoding={encoding}"):
        read(name, content.encode(encoding))
    expected = [content] if name == "a.txt" else TEXTS
    assert read(name, content.encode(encoding), encoding=encoding) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_comes_before_the_named_encoding(encoding):
    assert read("a.csv", table().encode(encoding), encoding="cp1252") == TEXTS


def test_utf8_with_nuls_at_even_places_is_not_taken_for_utf16():
    assert read("a.csv", "id,text\n" + "1,a\0b c d\n" * 50) == ["a\0b c d"] * 50


@pytest.mark.parametrize("vocabulary", [512, 4096, 50257])
def test_token_ids_are_not_taken_for_utf16(vocabulary):
    weights = [1 / (rank + 1) for rank in range(vocabulary)]
    ids = random.Random(0).choices(range(1, vocabulary + 1), weights, k=2000)
    with pytest.raises(UserError, match=r"train.bin looks like an array of token ids"):
        read("train.bin", struct.pack("<2000H", *ids))


@pytest.mark.parametrize("name", ["ids.bin", "ids.npy", "ids"])
def test_nor_are_ids_that_would_be_good_text(name):
    ids = np.array([*b"an array of small ids\n"] * 50, np.uint16)
    np.save(saved := io.BytesIO(), ids)
    with pytest.raises(UserError, match="looks like an array of token ids"):
        read(name, ids.tobytes() if name == "ids.bin" else saved.getvalue())


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize("first", [int, "sku-{}".format])
def test_stray_quotes_swallow_no_rows(delimiter, first):
    texts = [f"item {number}" for number in range(30)]
    texts[4], texts[20] = '"tall lamp', 'shelf 40"'
    content = "".join(f"{first(n)}{delimiter}{text}\n" for n, text in enumerate(texts))
    with pytest.raises(UserError, match=r"lines 6 to 22: these look like rows.*data.quotes=text"):
        read("a.csv", f"id{delimiter}text\n{content}")
    assert read("a.csv", f"id{delimiter}text\n{content}", quotes="text") == texts
    assert len(read("a.csv", f"id{delimiter}text\n{content}", quotes="csv")) == 14


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize("line", ["So it goes, she said", "\tx = 1", "wait; then go"])
def test_quoted_prose_and_code_are_not_taken_for_rows(delimiter, line):
    text = "\n".join(["Start", line, line, line, line])
    assert read("a.csv", table([{"id": 1, "text": text}], delimiter=delimiter)) == [text]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_row_of_too_many_values_is_refused_but_its_text_may_hold_any_marks(name, monkeypatch):
    monkeypatch.setattr(limits, "ROW_VALUES", 1000)
    indent = 1 if name == "a.json" else None
    assert read(name, json.dumps({"text": '{"},' * 2000}, indent=indent)) == ['{"},' * 2000]
    with pytest.raises(UserError, match="a row has over 1,000 values"):
        read(name, json.dumps({"text": "a", "unused": [{}] * 100_000}, indent=indent))


def test_a_late_accent_in_cp1252_is_refused_at_its_line_until_the_encoding_is_named():
    text = ("plain " * 20 + "\n") * 20_000 + "café"
    with pytest.raises(UserError, match="line 20001: not valid utf-8"):
        read("a.txt", text.encode("cp1252"))
    assert read("a.txt", text.encode("cp1252"), encoding="cp1252") == [text]


def test_a_named_encoding_that_lacks_its_byte_order_mark_is_refused():
    with pytest.raises(UserError, match="line 1: not valid utf-16"):
        read("a.txt", "text", encoding="utf-16")


def test_the_settings_overrule_detection():
    assert read("a.jsonl", JSONL, format="text") == [JSONL]
    assert read("a.csv", "body\ncafé".encode("cp1252"), text_field="body", encoding="cp1252") == [
        "café"
    ]


BROKEN = {
    "cut.jsonl": (JSONL + '\n{"text": "oops\n', "cut.jsonl, line 8: broken JSON"),
    "first.jsonl": ('{"text": oops\n' + JSONL, "first.jsonl, line 1: broken JSON"),
    "field.jsonl": (JSONL + '{"body": "x", "id": 1}', "line 7: no field 'text'.*'body', 'id'"),
    "number.jsonl": ('{"text": 5}', "line 1: the field 'text' holds the int 5"),
    "surrogate.jsonl": ('{"text": "\\ud800"}', "line 1: .* surrogate"),
    "comma.json": ('[\n{"text": "a"}\n{"text": "b"}]', "comma.json, line 3: broken JSON"),
    "open.json": ('[{"text": "a"},\n', "open.json, line 2: broken JSON"),
    "nested.json": ('{\n"data": [{"text": "a"}]}', "no field 'text'; the fields found are 'data'"),
    "field.csv": ("id;body\n1;x\n", "field.csv, line 1: no field 'text'.*'id', 'body'"),
    "kind.csv": ("id,kind,body\n1,image,a\n2,text,b\n3,link,c\n", "line 1: no field 'text'"),
    "twice.csv": ("text,text\na,b\n", "more than one column"),
    "wide.csv": ('id,text\n1,"a\nb"\n2,c, d\n', "wide.csv, line 4: 3 cells where the header has 2"),
    "narrow.csv": ("id,text\n1,a\nb\n", "narrow.csv, line 3: 1 cells"),
    "quote.csv": ('id,text\n1,a\n2,"b\n3,c\n', "quote.csv, line 3: broken quoting"),
    "field.parquet": (parquet([{"body": "x"}]), "no field 'text'; the fields found are 'body'"),
    "cut.parquet": (parquet()[:-20], "not a readable Parquet file"),
    "latin.txt": ("one\ncafé\n".encode("cp1252"), "latin.txt, line 2: .*data.encoding"),
    "replaced.txt": ("\ufffd\r\n\r".encode() + b"caf\xe9\n", "replaced.txt, line 3: not valid"),
    "half.json": ('[\n{"text": "\\ud800"}]', "half.json, line 2: .* surrogate"),
    "cut-second.jsonl.zst": (zstandard.compress(JSONL.encode()) + b"(\xb5", "truncated archive"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "truncated archive"),
    "cut.jsonl.zst": (zstandard.compress(JSONL.encode())[:-5], "truncated archive"),
    "nul.txt": (b"one\0two\n", "holds a NUL byte"),
    "book.xlsx": (b"PK\x03\x04" + bytes(50), "is not text"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line(name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=message):
        read(name, content)


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r"))),
    st.integers(1, 40),
    st.sampled_from([None, 1]),
)
def test_an_array_reads_the_same_wherever_the_buffer_ends(monkeypatch, texts, chars, indent):
    monkeypatch.setattr(json_rows, "_READ_CHARS", chars)
    rows = [{"n": [-1.5e-7, True, None], "text": text} for text in texts]
    assert read("a.json", json.dumps(rows, indent=indent)) == texts


def test_parquet_keeps_none_of_the_row_groups_that_it_has_read():
    path, texts = Path("large.parquet"), [os.urandom(100).hex() for _ in range(40_000)]
    pyarrow.parquet.write_table(
        pyarrow.table({"text": texts}), path, row_group_size=1000, compression="none"
    )
    tracemalloc.start()
    count = sum(1 for _ in read_file(path, ReadOptions("auto", "utf-8", "auto"), RowReader("text")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == len(texts)
    assert peak < path.stat().st_size / 3
