"""Turns the `data` section of an event table into stores, once for each content."""

import hashlib
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig, SourceConfig
from moe_train.config.events import BUILTIN_EVENTS, EventsConfig, Kind
from moe_train.data.cache import cached_folder, digest, read_index, write_index
from moe_train.data.events.builtin import Statements
from moe_train.data.events.fitting import Sequences, find_sequences, fit_schema, training_lengths
from moe_train.data.events.schema import EMPTY, FIRST_LABEL, OTHER, Column, Schema, schema_in
from moe_train.data.events.sorting import Sorted, sort_events
from moe_train.data.events.store import EventStore
from moe_train.data.events.survey import Survey
from moe_train.data.events.tables import Table, file_fingerprint, open_table
from moe_train.data.readers.builtin import library_code
from moe_train.data.sources import find_files
from moe_train.data.store import Store, StoreInfo
from moe_train.data.tokenizer import read_tokenizer
from moe_train.errors import UserError

# Part of every cache key. Raise it when the same input would give other stores.
STORE_VERSION = 1
_NOT_IN_STORES = {"weights", "class_weights", "stride", "context"}


def prepare_events(
    data: DataConfig,
    tokenizer: PreTrainedTokenizerBase | None,
    training: bool = True,
    inputs_only: bool = False,
) -> tuple[PreTrainedTokenizerBase, dict[str, Store], dict[str, Store]]:
    """The tokenizer, and the training and validation stores. A given tokenizer has the schema."""
    schema = _inherited(tokenizer, data.events) if tokenizer else None
    sources = [*(data.train.values() if training else ()), *(data.val or {}).values()]
    contents = [
        [_fingerprints(source, data.events), source.encoding or data.encoding] for source in sources
    ]
    settings = data.events.model_dump(exclude=_NOT_IN_STORES), data.val_fraction, data.val_max_bytes
    key = digest(
        [
            "events",
            STORE_VERSION,
            contents,
            settings,
            schema and schema.model_dump(),
            training,
            inputs_only,
        ]
    )
    folder = cached_folder(key, partial(_build, data, sources, schema, training, inputs_only))
    tokenizer = read_tokenizer(folder / "tokenizer")
    columns, (*train, val) = len(_inherited(tokenizer, data.events).columns), read_index(folder)
    return (
        tokenizer,
        {
            name: EventStore(folder, info, columns, True, data.events)
            for name, info in zip(data.train, train, strict=False)
        },
        {
            name: EventStore(folder, val, columns, False, data.events)
            for name in data.val or data.train
        },
    )


def _inherited(tokenizer: PreTrainedTokenizerBase, settings: EventsConfig) -> Schema:
    if (schema := schema_in(tokenizer)) is None:
        raise UserError("data.format is events, but the run that this starts from is not of events")
    names = [column.name for column in schema.columns]
    if settings.inputs != names[: schema.inputs]:
        raise UserError(
            f"the model reads {', '.join(names[: schema.inputs])}; set data.events.inputs to those"
        )
    for column in schema.columns:
        if (
            settings.types.get(column.name, column.kind) != column.kind
            or len(column.labels) > settings.max_categories
        ):
            raise UserError(
                f"the model has {column.name} as a {column.kind} with {len(column.labels)} "
                "label(s); data.events.types and max_categories cannot change that"
            )
    return schema


def _files(source: SourceConfig) -> list[Path]:
    return list(dict.fromkeys(file for location in source.path for file in find_files(location)))


def _fingerprints(source: SourceConfig, settings: EventsConfig) -> list[str]:
    if source.path == [BUILTIN_EVENTS]:
        return [digest(sorted(library_code()))]
    found = [file_fingerprint(path) for path in _files(source)]
    return sorted(found) if settings.order else found


def _build(
    data: DataConfig,
    sources: list[SourceConfig],
    schema: Schema | None,
    training: bool,
    inputs_only: bool,
    folder: Path,
) -> None:
    notes: list[str] = []
    stores = []
    for number, source in enumerate(sources):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            events = _read(source, data, schema, inputs_only, Path(scratch), notes)
            sequences, label = find_sequences(events), ", ".join(source.path)
            kept = lengths = np.diff(sequences.offsets)
            splits = training and len(sources) == 1
            if splits and np.array_equal(kept := training_lengths(sequences, data), lengths):
                raise UserError(
                    f"{label} has no events to hold out: a split by time needs a sequence of two, "
                    "and one by sequence two sequences; see data.events.sequence and split"
                )
            schema = fit_schema(schema, events, sequences, kept, data, Path(scratch))
            values = _write_values(folder / f"{number}.values", events, schema, notes, label)
        stores.append(_write_part(folder, str(number), sequences, kept * 0, kept, values))
        if splits:
            os.link(folder / "0.values", folder / "1.values")
            stores.append(_write_part(folder, "1", sequences, kept, lengths, values))
    assert schema is not None
    schema.tokenizer().save_pretrained(folder / "tokenizer")
    write_index(folder, stores, notes)


def _read(
    source: SourceConfig,
    data: DataConfig,
    schema: Schema | None,
    inputs_only: bool,
    scratch: Path,
    notes: list[str],
) -> Sorted:
    settings = data.events
    named = {
        "targets": [] if inputs_only else settings.targets,
        "inputs": settings.inputs,
        "order": settings.order,
    }
    wanted = {column: key for key, columns in named.items() for column in columns}
    wanted |= {settings.sequence: "sequence"} if settings.sequence else {}
    tables: list[Table] = (
        [Statements(wanted)]
        if source.path == [BUILTIN_EVENTS]
        else [open_table(path, wanted, source.encoding or data.encoding) for path in _files(source)]
    )
    notes += [note for table in tables for note in table.notes]
    if not (surveys := [survey for table in tables if (survey := Survey(table, settings)).rows]):
        raise UserError(f"{', '.join(source.path)} holds no events")
    for column in settings.order:
        if len(places := {survey.is_dated(column): survey.table.place for survey in surveys}) > 1:
            dated, other = (places[key].rpartition(",")[0] for key in (True, False))
            raise UserError(
                f"the column {column!r} has dates in {dated}, but numbers in {other}; make them "
                "alike"
            )
    kinds = {column.name: column.kind for column in schema.columns} if schema else {}
    new = [name for name in settings.columns if name not in kinds]
    kinds |= {name: settings.types.get(name) or _kind(surveys, name) for name in new}
    return sort_events(surveys, kinds, settings, scratch, notes)


def _kind(surveys: list[Survey], column: str) -> Kind:
    return "real" if any(survey.kind(column) == "real" for survey in surveys) else "category"


def _write_values(path: Path, events: Sorted, schema: Schema, notes: list[str], label: str) -> str:
    """Returns their hash."""
    content, others, total = hashlib.sha256(), np.zeros(len(schema.columns), np.int64), 0
    with path.open("wb") as file:
        for batch in events.batches(*(f"c{n}" for n in range(len(schema.columns)))):
            values = np.column_stack(
                [_encoded(*pair) for pair in zip(schema.columns, batch.columns, strict=True)]
            )
            others, total = others + (values == OTHER).sum(0), total + len(values)
            content.update(data := values.astype("<f4").tobytes())
            file.write(data)
    notes += [
        f"{Path(label).name}: in {count:,} of {total:,} events, {column.name} has a value beyond "
        "the "
        f'{len(column.labels):,} that are kept from training, and counts as "other"'
        for column, count in zip(schema.columns, others, strict=True)
        if column.kind == "category" and count > total / 100
    ]
    return content.hexdigest()


def _encoded(column: Column, cells: pa.Array) -> NDArray[np.float64]:
    if column.kind == "real":
        return np.asarray((cells.to_numpy(zero_copy_only=False) - column.mean) / column.std)
    codes = pc.index_in(cells, pa.array(column.labels, pa.string())).fill_null(OTHER - FIRST_LABEL)
    return np.where(
        pc.equal(cells, "").to_numpy(zero_copy_only=False), EMPTY, codes.to_numpy() + FIRST_LABEL
    )


def _write_part(
    folder: Path,
    name: str,
    sequences: Sequences,
    begins: NDArray[np.int64],
    ends: NDArray[np.int64],
    values: str,
) -> StoreInfo:
    content = hashlib.sha256(values.encode())
    for suffix, numbers in {
        "offsets": sequences.offsets,
        "scored": np.column_stack([begins, ends]),
    }.items():
        (folder / f"{name}.{suffix}").write_bytes(data := numbers.astype("<i8").tobytes())
        content.update(data)
    pq.write_table(pa.table({"sequence": sequences.names}), folder / f"{name}.names")
    return StoreInfo(
        name, "<f4", len(begins), int((ends - begins).sum()), 0, 0, content.hexdigest()
    )
