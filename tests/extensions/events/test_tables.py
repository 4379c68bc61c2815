"""Reading, splitting and windowing."""

import gzip
import itertools
import math
import random
import shutil
import statistics
import unicodedata
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import moe_train
from moe_train.cli import main
from moe_train.data.corpus import prepare_corpus
from moe_train.data.given_rows import store_rows
from moe_train.extensions.events.schema import schema_in
from moe_train.extensions.events.tables import files as tables
from moe_train.extensions.events.tables import sorter as sorting
from moe_train.extensions.events.tables.dates import read_date
from moe_train.extensions.events.tables.numbers import read_number
from tests.support.events import HEADER, SETTINGS, rows, write


def corpus_of(path, *overrides):
    return prepare_corpus(
        moe_train.load_config(None, SETTINGS, f"data.train={path}", *overrides).data
    )


def content_of(path, *overrides):
    corpus = corpus_of(path, *overrides)
    return corpus.fingerprint(), schema_in(corpus.tokenizer)


def changed(time=str, amount=str):
    return [
        [user, time(at), action, "" if paid is None else amount(paid), code]
        for user, at, action, paid, code in rows()
    ]


def german(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


def as_parquet(path):
    pq.write_table(
        pa.Table.from_pylist([dict(zip(HEADER, row, strict=True)) for row in rows()]), path
    )


def as_stored_rows(path):
    objects = [dict(zip(HEADER, row, strict=True)) for row in rows()]
    shutil.copyfile(store_rows(objects, "data"), path)


def as_folder(path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    write(path / "b.csv", rows()[:100])
    write(path / "a.tsv", changed(amount=german)[100:], delimiter="\t")


FORMS = {
    "semicolons": lambda p: write(p, changed(amount=german), delimiter=";"),
    "currency": lambda p: write(p, changed(amount="${:,.2f}".format)),
    "title": lambda p: write(p, above=[["Report, of 2024"], []]),
    "empty rows": lambda p: write(p, [line for row in rows() for line in (row, [""] * 5, [])]),
    "utf-16": lambda p: write(p, encoding="utf-16", delimiter="\t"),
    "headers": lambda p: write(p, header=[f" {name.upper()}" for name in HEADER]),
    "unsorted": lambda p: write(p, random.Random(0).sample(rows(), len(rows()))),
    "gaps": lambda p: write(
        p, [[*row[:3], "#N/A" if row[3] is None else row[3], row[4]] for row in rows()]
    ),
    "decomposed": lambda p: p.write_text(unicodedata.normalize("NFD", write(p).read_text())),
    "gzip": lambda p: p.write_bytes(gzip.compress(write(p).read_bytes())),
    "parquet": as_parquet,
    "rows from Python": as_stored_rows,
    "folder": as_folder,
    **{
        form: lambda p, form=form: write(p, changed(time=lambda at: at.strftime(form)))
        for form in (
            "%d/%m/%Y %H:%M",
            "%m/%d/%y %I:%M %p",
            "%d.%m.%Y %H:%M",
            "%d %b %Y %H:%M",
            "%Y/%m/%d %H:%M",
            "%a %d/%m/%Y %H:%M",
            "%d-%b-%y %H:%M",
            "%s",
        )
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_reads_as_the_clean_one(form, tmp_path):
    FORMS[form](tmp_path / "saved")
    assert content_of(tmp_path / "saved") == content_of(write(tmp_path / "clean.csv"))


def test_another_encoding_is_refused_until_it_is_named(tmp_path):
    path = write(tmp_path / "t.csv", encoding="cp1252")
    with pytest.raises(moe_train.UserError, match=r"t\.csv, line \d+: not valid utf-8.*encoding"):
        corpus_of(path)
    clean = corpus_of(write(tmp_path / "clean.csv"))
    assert corpus_of(path, "data.encoding=cp1252").fingerprint() == clean.fingerprint()


@pytest.mark.parametrize("overlap", ["the same file", "the same events"])
def test_events_that_are_in_data_val_are_not_trained_on(overlap, tmp_path):
    table = rows()
    (folder := tmp_path / "log").mkdir()
    write(folder / "a.csv", table[:150])
    write(folder / "b.csv", table[150:])
    val = write(tmp_path / "held.csv", table[150:], delimiter=";" if "events" in overlap else ",")
    apart = corpus_of(folder / "a.csv", f"data.val={val}")
    assert corpus_of(folder, f"data.val={val}").fingerprint() == apart.fingerprint()
    with pytest.raises(moe_train.UserError, match="no events left to train on"):
        corpus_of(folder / "b.csv", f"data.val={val}")


def test_chunks_of_any_size_give_the_same_events(tmp_path, monkeypatch):
    _, expected = content_of(write(tmp_path / "clean.csv"))
    values = corpus_of("clean.csv").train["data"].values
    for module in (tables, sorting):
        monkeypatch.setattr(module, "CHUNK", 7)
    corpus = corpus_of(write(tmp_path / "other.csv", delimiter="\t"))
    assert schema_in(corpus.tokenizer).columns[::2] == expected.columns[::2]
    assert corpus.train["data"].values == pytest.approx(values, nan_ok=True)


@pytest.mark.parametrize(
    ("cell", "mark", "number"),
    [
        ("1,234.5", ".", "1234.5"),
        ("1.234", ",", "1234"),
        ("1\u00a0234,5 \u20ac", ",", "1234.5"),
        ("(3.5)", ".", "-3.5"),
        ("\u22122e-3", ".", "-0.002"),
        ("3.5-", ".", "-3.5"),
        ("\uff11\uff0e\uff15", ".", "1.5"),
        ("12.5%", ".", "0.125"),
        ("-$.5", ".", "-0.5"),
        ("1,23", ".", None),
        ("0,123", ".", None),
        (".", ".", None),
        ("1-2", ".", None),
        ("e5", ".", None),
    ],
)
def test_numbers(cell, mark, number):
    assert read_number(cell, mark) == (number and Decimal(number))


@pytest.mark.parametrize(
    ("cell", "order", "date"),
    [
        ("3/2/24", "dmy", (2024, 2, 3)),
        ("3/2/24", "mdy", (2024, 3, 2)),
        ("13/2/2024", "mdy", None),
        ("Feb 3, 2024 1:05 PM", "dmy", (2024, 2, 3, 13, 5)),
        ("2024-02-03T02:00+02:00", "dmy", (2024, 2, 3)),
        ("March", "dmy", None),
        ("10:30", "dmy", None),
        ("09:30 05/01/2024", "dmy", None),
        ("05 01 2024", "dmy", None),
        ("2024-02-03 1:00 XYZ", "dmy", None),
    ],
)
def test_dates(cell, order, date):
    assert read_date(cell, order) == (date and datetime(*date, tzinfo=UTC).timestamp())


EARLY = [row for row in rows() if row[1] < datetime(2024, 1, 12)]
TWO_WAY_DATES = [[row[0], row[1].strftime("%d/%m/%Y"), *row[2:]] for row in EARLY]
TWO_WAY_NUMBERS = [[*row[:3], "1.234", row[4]] for row in EARLY]


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        (
            TWO_WAY_DATES,
            {},
            ["line 3: '02/01/2024' in the column 'time'", "data.events.date_format"],
        ),
        (
            TWO_WAY_NUMBERS,
            {"delimiter": ";"},
            ["'1.234' in the column 'amount'", "data.events.decimal"],
        ),
        (
            EARLY,
            {"header": ["user", "time", "action", "sum", "code"]},
            ["no column 'amount'", "'sum'", "data.events.inputs"],
        ),
        (
            [*EARLY, ["u1", "2024-05-05", "view", "12 kg", ""]],
            {},
            ["'12 kg'", "data.events.types.amount"],
        ),
        (
            [*EARLY, ["Total", "", "", "5", ""]],
            {},
            [f"line {len(EARLY) + 2}: '' in the column 'time'"],
        ),
        ([*EARLY, ["", "2024-05-05", "", "5", ""]], {}, ["the column 'user' is empty"]),
        ([*EARLY, ["u1", "2024-05-05", "", "1e400", ""]], {}, ["too large"]),
        (
            [*TWO_WAY_NUMBERS, ["u1", "2024-05-05", "", "950", ""]],
            {"delimiter": "\t"},
            ["data.events.decimal"],
        ),
        ([], {}, ["holds no events"]),
        (EARLY[:1], {}, ["no events to hold out"]),
    ],
    ids=lambda value: (
        value[0] if value and isinstance(value, list) and isinstance(value[0], str) else ""
    ),
)
def test_what_is_ambiguous_or_missing_exits_2(table, options, cause, tmp_path, capsys):
    assert (
        main(["train", SETTINGS, f"data.train={write(tmp_path / 't.csv', table, **options)}"]) == 2
    )
    error = capsys.readouterr().err
    assert [part for part in cause if part not in error] == [], error


def test_a_declared_category_has_no_say_in_the_decimal_mark(tmp_path):
    table = [[*row[:3], "1,659", "2.1"] for row in EARLY]
    with pytest.raises(moe_train.UserError, match="'1,659' in the column 'amount' may have"):
        corpus_of(
            write(tmp_path / "t.csv", table, delimiter=";"), "data.events.types.code=category"
        )


def test_dates_in_one_file_and_serial_numbers_in_another_are_refused(tmp_path):
    write(tmp_path / "a.csv")
    write(tmp_path / "b.csv", [["u01", 45296, "view", 1.5, ""]])
    with pytest.raises(moe_train.UserError, match=r"dates in .*a.csv, but numbers in .*b.csv"):
        corpus_of("*.csv")


def test_the_named_settings_settle_it(tmp_path):
    dates = write(tmp_path / "dates.csv", TWO_WAY_DATES)
    assert content_of(dates, "data.events.date_format=%d/%m/%Y") == content_of(
        write(tmp_path / "clean.csv", EARLY)
    )
    numbers = write(tmp_path / "numbers.csv", TWO_WAY_NUMBERS, delimiter=";")
    for mark, mean in {".": 1.234, ",": 1234}.items():
        _, schema = content_of(
            numbers, f"data.events={{decimal: '{mark}', types: {{amount: real}}}}"
        )
        assert schema.columns[1].mean == pytest.approx(mean)


def test_ties_do_not_depend_on_the_rows_order(tmp_path, caplog):
    table = [[row[0], 5, *row[2:]] for row in rows()]
    assert content_of(write(tmp_path / "a.csv", table)) == content_of(
        write(tmp_path / "b.csv", table[::-1])
    )
    assert "share their order" in caplog.text


def test_the_order_of_tied_events_says_nothing_of_the_next(tmp_path):
    rng = random.Random(0)
    table = [["a", n // 10, rng.choice("abcd"), 1.5, ""] for n in range(4000)]
    actions = corpus_of(write(tmp_path / "t.csv", table)).train["data"].values[:, 0].tolist()
    pairs = Counter(itertools.pairwise(actions))
    assert list(pairs.values()) == pytest.approx([250] * 16, abs=60)


def test_only_training_events_are_fitted_and_labels_stay_as_they_are(tmp_path):
    table = [
        ["a", n, action, amount, code]
        for n, (action, amount, code) in enumerate(
            [("NA", 1.5, "007"), ("", "", "7"), ("NA", 3.5, "007"), ("new", 99.5, "8")]
        )
    ]
    corpus = corpus_of(write(tmp_path / "t.csv", table), "data.val_fraction=0.25")
    action, amount, code = schema_in(corpus.tokenizer).columns
    assert (action.labels, action.counts, code.labels) == (["NA"], [1, 0, 2], ["007", "7"])
    assert (amount.kind, amount.mean, amount.std) == ("real", 2.5, statistics.pstdev([1.5, 3.5]))
    [(_, counted, values)] = corpus.val["data"].row(0, 8)
    assert counted.tolist() == [-100, -100, -100, 0]
    assert values.ravel().tolist() == pytest.approx(
        [2, -1, 2, 0, math.nan, 3, 2, 1, 2, 1, 97, 1], nan_ok=True
    )


def windows(store, length):
    """Each window's amounts, with a star on those that count."""
    pieces = (store.row(n, length)[0] for n in range(store.row_count(length)))
    return [
        " ".join(
            f"{round(v):d}" + "*" * int(t == 0)
            for v, t in zip(p.values[:, 1] * 2 + 3, p.targets, strict=True)
        )
        for p in pieces
    ]


def test_windows_follow_the_stride_and_validation_reads_earlier_events(tmp_path):
    path = write(tmp_path / "t.csv", [["a", n, "x", f"{n}.0", ""] for n in range(10)])
    corpus = corpus_of(path, "data.val_fraction=0.3", "data.events.stride=2")  # mean 3, spread 2
    assert windows(corpus.train["data"], 4) == ["0* 1* 2* 3*", "2* 3* 4* 5*", "4* 5* 6*"]
    assert windows(corpus.val["data"], 4) == ["5 6 7* 8*", "6 7 8 9*"]
    assert windows(corpus_of(path, "data.val_fraction=0.3").train["data"], 4) == [
        "0* 1* 2* 3*",
        "3* 4* 5* 6*",
    ]


def test_a_split_by_sequence_holds_out_whole_ones(tmp_path):
    table = [[*row[:4], row[0]] for row in rows()]
    corpus = corpus_of(write(tmp_path / "t.csv", table), "data.events.split=sequence")
    val, users = corpus.val["data"], schema_in(corpus.tokenizer).columns[2].labels
    assert val.info.tokens == sum(row[0] not in users for row in table) >= 0.1 * len(table)
    assert {code for n in range(val.row_count(8)) for code in val.row(n, 8)[0].values[:, 2]} == {1}


@pytest.mark.parametrize("name", ["a[1]", "a*?", "c0=x", "it's"])
def test_the_name_of_the_cache_is_no_pattern_and_no_column(name, tmp_path, monkeypatch):
    expected = content_of(write(tmp_path / "events.csv"))
    monkeypatch.setenv("MOE_TRAIN_CACHE", str(tmp_path / name))
    assert content_of(tmp_path / "events.csv") == expected


def test_stray_quotes_swallow_no_events(tmp_path):
    table = rows()
    table[3][2], table[40][2] = '"view', 'view 2"'
    lines = ("\t".join(str(cell or "") for cell in row) + "\n" for row in [HEADER, *table])
    (path := tmp_path / "a.tsv").write_text("".join(lines))
    with pytest.raises(moe_train.UserError, match="lines 5 to 42: these look like rows"):
        corpus_of(path)
    assert content_of(path, "data.quotes=text") == content_of(write(tmp_path / "b.csv", table))
