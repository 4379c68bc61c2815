"""Turns the `data` section of an event table into stores, once for each content."""

import tempfile
from functools import partial
from itertools import filterfalse
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig, Quotes, SourceConfig
from moe_train.config.events import BUILTIN_EVENTS, EventsConfig, Kind
from moe_train.data.cache import Index, cached_folder, digest, read_index, write_index
from moe_train.data.corpus import Corpus
from moe_train.data.listing import list_files, with_validation_splits
from moe_train.data.locations import is_local
from moe_train.data.readers.builtin import library_code
from moe_train.data.readers.formats import is_parquet
from moe_train.data.readers.streams import read_head
from moe_train.data.source_keys import check_keys, check_shared_keys
from moe_train.data.sources import file_hash
from moe_train.data.store import Store
from moe_train.data.tokenizer import read_tokenizer
from moe_train.errors import UserError
from moe_train.extensions.events.schema import Schema, schema_in
from moe_train.extensions.events.statistics import find_sequences, fit_schema, training_lengths
from moe_train.extensions.events.store import EventStore
from moe_train.extensions.events.tables.builtin import Statements
from moe_train.extensions.events.tables.files import Table, open_table
from moe_train.extensions.events.tables.sorter import Sorted, remove_events, sort_events
from moe_train.extensions.events.tables.survey import Survey
from moe_train.extensions.events.writer import write_part, write_values

_NOT_IN_STORES = {"weights", "class_weights", "stride", "context"}


def prepare_events(
    data: DataConfig,
    tokenizer: PreTrainedTokenizerBase | None,
    training: bool = True,
    inputs_only: bool = False,
) -> Corpus:
    """The tokenizer, and the training and validation stores. A given tokenizer has the schema."""
    schema = _inherited(tokenizer, data.events) if tokenizer else None
    data = with_validation_splits(data)
    sources = [*(data.train.values() if training else ()), *(data.val or {}).values()]
    for source in sources:
        check_keys(source, [_keys_read(source, data)])
        list_files(source, data).report(", ".join(source.path))
    if training:
        check_shared_keys(data, (_keys_read(source, data) for source in sources))
    contents = [[_fingerprints(source, data), *_spelling(source, data)] for source in sources]
    settings = data.events.model_dump(exclude=_NOT_IN_STORES), data.val_fraction, data.val_max_bytes
    inherited = schema and schema.model_dump()
    key = ["events", contents, settings, inherited, training, inputs_only]
    folder = cached_folder(key, partial(_build, data, sources, schema, training, inputs_only))
    return open_events(folder, data)


def open_events(folder: Path, data: DataConfig) -> Corpus:
    tokenizer = read_tokenizer(folder / "tokenizer")
    columns = len(_inherited(tokenizer, data.events).columns)
    *train, val = read_index(folder).stores
    store = partial(EventStore, folder, columns=columns, settings=data.events)
    train_stores: dict[str, Store] = {
        name: store(info, training=True) for name, info in zip(data.train, train, strict=False)
    }
    val_names = data.val or data.train
    return Corpus(tokenizer, train_stores, {name: store(val, training=False) for name in val_names})


def _inherited(tokenizer: PreTrainedTokenizerBase, settings: EventsConfig) -> Schema:
    schema = schema_in(tokenizer)
    names = [column.name for column in schema.columns]
    if settings.inputs != names[: schema.inputs]:
        raise UserError(
            f"the model reads {', '.join(names[: schema.inputs])}; set data.events.inputs to those"
        )
    for column in schema.columns:
        retyped = settings.types.get(column.name, column.kind) != column.kind
        if retyped or len(column.labels) > settings.max_categories:
            raise UserError(
                f"the model has {column.name} as a {column.kind} with {len(column.labels)} "
                "label(s); data.events.types and max_categories cannot change that"
            )
    return schema


def _spelling(source: SourceConfig, data: DataConfig) -> tuple[str, Quotes]:
    return source.encoding or data.encoding, source.quotes or data.quotes


def _keys_read(source: SourceConfig, data: DataConfig) -> tuple[str, ...]:
    files = list_files(source, data).files
    return () if all(is_parquet(read_head(path)) for path in files) else ("encoding", "quotes")


def _fingerprints(source: SourceConfig, data: DataConfig) -> list[str]:
    if source.path == [BUILTIN_EVENTS]:
        return [digest(sorted(library_code()))]
    for location in filterfalse(is_local, source.path):
        raise UserError(
            f"no file, folder or glob matches {location}, and events are read from those"
        )
    found = [file_hash(path) for path in list_files(source, data).files]
    return sorted(found) if data.events.order else found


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
            if training and data.val and not number:
                events = _read_apart(source, sources[1], data, schema, Path(scratch), notes)
            else:
                files = list_files(source, data).files
                events = _read(source, files, data, schema, inputs_only, Path(scratch), notes)
            sequences, label = find_sequences(events), ", ".join(source.path)
            kept = lengths = np.diff(sequences.offsets)
            splits = training and len(sources) == 1
            if splits and np.array_equal(kept := training_lengths(sequences, data), lengths):
                raise UserError(
                    f"{label} has no events to hold out: a split by time needs a sequence of two, "
                    "and one by sequence two sequences; see data.events.sequence and split"
                )
            schema = fit_schema(schema, events, sequences, kept, data, Path(scratch))
            values = write_values(folder / f"{number}.values", events, schema, notes, label)
        stores.append(write_part(folder, str(number), sequences, kept * 0, kept, values))
        if splits:
            stores.append(write_part(folder, "0.held", sequences, kept, lengths, values))
    assert schema is not None
    schema.tokenizer().save_pretrained(folder / "tokenizer")
    write_index(folder, Index(stores, notes))


def _read_apart(
    source: SourceConfig,
    val: SourceConfig,
    data: DataConfig,
    schema: Schema | None,
    scratch: Path,
    notes: list[str],
) -> Sorted:
    """The training events, without those that are also for validation."""
    label, val_files = ", ".join(source.path), list_files(val, data).files
    nothing_left = UserError(
        f"{label} has no events left to train on beside those for validation; give a data.val "
        "that differs from it"
    )
    held_files, listed = set(map(file_hash, val_files)), list_files(source, data).files
    files = [path for path in listed if file_hash(path) not in held_files]
    if listed and not files:
        raise nothing_left
    if len(files) < len(listed):
        notes.append(f"left out {len(listed) - len(files)} file(s) that are also in data.val")
    events = _read(source, files, data, schema, False, scratch, notes)
    if not data.events.order:  # then nothing tells one event from another of the same values
        return events
    (val_scratch := scratch / "val").mkdir()
    typed = data.model_copy(
        update={"events": data.events.model_copy(update={"types": events.kinds})}
    )
    held = _read(val, val_files, typed, schema, False, val_scratch, [])
    kept, removed = remove_events(events, held, scratch)
    if not kept:
        raise nothing_left
    if removed:
        notes.append(f"left out {removed:,} training event(s) that are also in data.val")
    return events


def _read(
    source: SourceConfig,
    files: list[Path],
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
    tables: list[Table] = [open_table(path, wanted, *_spelling(source, data)) for path in files]
    if source.path == [BUILTIN_EVENTS]:
        tables = [Statements(wanted)]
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
