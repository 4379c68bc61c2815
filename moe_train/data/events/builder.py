"""Turns the `data` section of an event table into stores, once for each content."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig, Quotes, SourceConfig
from moe_train.config.events import BUILTIN_EVENTS, EventsConfig, Kind
from moe_train.data.cache import Index, cached_folder, digest, read_index, write_index
from moe_train.data.events.builtin import Statements
from moe_train.data.events.schema import Schema, schema_in
from moe_train.data.events.sorter import Sorted, sort_events
from moe_train.data.events.statistics import find_sequences, fit_schema, training_lengths
from moe_train.data.events.store import EventStore
from moe_train.data.events.survey import Survey
from moe_train.data.events.tables import Table, open_table
from moe_train.data.events.writer import write_part, write_values
from moe_train.data.readers.builtin import library_code
from moe_train.data.sources import file_hash, find_files
from moe_train.data.store import Store
from moe_train.data.tokenizer import read_tokenizer
from moe_train.errors import UserError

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
        [_fingerprints(source, data.events), *_spelling(source, data)] for source in sources
    ]
    settings = data.events.model_dump(exclude=_NOT_IN_STORES), data.val_fraction, data.val_max_bytes
    inherited = schema and schema.model_dump()
    key = ["events", contents, settings, inherited, training, inputs_only]
    folder = cached_folder(key, partial(_build, data, sources, schema, training, inputs_only))
    return open_events(folder, data)


def open_events(
    folder: Path, data: DataConfig
) -> tuple[PreTrainedTokenizerBase, dict[str, Store], dict[str, Store]]:
    tokenizer = read_tokenizer(folder / "tokenizer")
    columns = len(_inherited(tokenizer, data.events).columns)
    *train, val = read_index(folder).stores
    store = partial(EventStore, folder, columns=columns, settings=data.events)
    train_stores: dict[str, Store] = {
        name: store(info, training=True) for name, info in zip(data.train, train, strict=False)
    }
    val_names = data.val or data.train
    return tokenizer, train_stores, {name: store(val, training=False) for name in val_names}


def _inherited(tokenizer: PreTrainedTokenizerBase, settings: EventsConfig) -> Schema:
    if (schema := schema_in(tokenizer)) is None:
        raise UserError("data.format is events, but the run that this starts from is not of events")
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


def _files(source: SourceConfig) -> list[Path]:
    return list(dict.fromkeys(file for location in source.path for file in find_files(location)))


def _fingerprints(source: SourceConfig, settings: EventsConfig) -> list[str]:
    if source.path == [BUILTIN_EVENTS]:
        return [digest(sorted(library_code()))]
    found = [file_hash(path) for path in _files(source)]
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
            values = write_values(folder / f"{number}.values", events, schema, notes, label)
        stores.append(write_part(folder, str(number), sequences, kept * 0, kept, values))
        if splits:
            stores.append(write_part(folder, "0.held", sequences, kept, lengths, values))
    assert schema is not None
    schema.tokenizer().save_pretrained(folder / "tokenizer")
    write_index(folder, Index(stores, notes))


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
        else [open_table(path, wanted, *_spelling(source, data)) for path in _files(source)]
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
