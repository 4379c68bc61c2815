"""Turns the `data` section of an event table into stores, once for each content."""

import tempfile
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig, Quotes, SourceConfig
from moe_train.config.events import BUILTIN_EVENTS, EventsConfig, Kind
from moe_train.data.cache import StoreIndex, cached_folder, digest, read_index, write_index
from moe_train.data.corpus import Corpus
from moe_train.data.given_rows import is_stored_rows
from moe_train.data.listing import list_files, with_validation_splits
from moe_train.data.locations import is_local
from moe_train.data.pinned_files import PinnedFile
from moe_train.data.readers.builtin import library_code
from moe_train.data.readers.formats import is_parquet
from moe_train.data.readers.streams import read_head
from moe_train.data.source_keys import check_keys, check_shared_keys
from moe_train.data.tokenizer import read_tokenizer
from moe_train.errors import UserError
from moe_train.extensions.events.schema import Schema, schema_in
from moe_train.extensions.events.statistics import find_sequences, fit_schema, training_lengths
from moe_train.extensions.events.store import EventStore
from moe_train.extensions.events.tables.builtin import Statements
from moe_train.extensions.events.tables.files import Table, Wanted, open_table
from moe_train.extensions.events.tables.sorter import Sorted, remove_events, sort_events
from moe_train.extensions.events.tables.survey import Survey
from moe_train.extensions.events.writer import write_part, write_values

_NOT_IN_STORES = {"weights", "class_weights", "stride", "context"}


class _TableSource(NamedTuple):
    """The files that together are one table, or the builtin table."""

    label: str
    files: list[PinnedFile]
    encoding: str
    quotes: Quotes

    def key(self, settings: EventsConfig) -> object:
        """Return what changes whenever its events might."""
        hashes = [file.sha256 for file in self.files]
        if self.label == BUILTIN_EVENTS:
            hashes = [digest(sorted(library_code()))]
        # Without columns to sort by, the order of the files is that of the events.
        return sorted(hashes) if settings.order else hashes, self.encoding, self.quotes

    def keys_read(self) -> tuple[str, ...]:
        """Return the keys of a source that have an effect on it."""
        is_binary = all(is_parquet(read_head(file.path)) for file in self.files)
        return () if is_binary else ("encoding", "quotes")

    def tables(self, wanted: Wanted) -> list[Table]:
        if self.label == BUILTIN_EVENTS:
            return [Statements(wanted)]
        tables = []
        for file in self.files:
            encoding = "utf-8" if is_stored_rows(file.path) else self.encoding
            tables.append(open_table(file.path, wanted, encoding, self.quotes))
        return tables


def prepare_events(
    data: DataConfig,
    tokenizer: PreTrainedTokenizerBase | None,
    training: bool = True,
    inputs_only: bool = False,
) -> Corpus:
    """Return the stores, for the schema in the given tokenizer or else for one that is fitted.

    Args:
        training: whether to read `data.train` as well as `data.val`.
        inputs_only: whether the table may lack the columns that are only targets.
    """
    schema = _inherited_schema(tokenizer, data.events) if tokenizer else None
    data = with_validation_splits(data)
    given = [*(data.train.values() if training else ()), *(data.val or {}).values()]
    sources = [_find_source(source, data) for source in given]
    if training:
        check_shared_keys(data, (source.keys_read() for source in sources))
    contents = [source.key(data.events) for source in sources]
    settings = data.events.model_dump(exclude=_NOT_IN_STORES), data.val_fraction, data.val_max_bytes
    key = ["events", contents, settings, schema and schema.model_dump(), training, inputs_only]
    folder = cached_folder(key, partial(_build, data, sources, schema, training, inputs_only))
    return open_events(folder, data)


def open_events(folder: Path, data: DataConfig) -> Corpus:
    tokenizer = read_tokenizer(folder / "tokenizer")
    columns = len(_inherited_schema(tokenizer, data.events).columns)
    *train, val = read_index(folder).stores
    store = partial(EventStore, folder, columns=columns, settings=data.events)
    return Corpus(
        tokenizer,
        {name: store(info, training=True) for name, info in zip(data.train, train, strict=False)},
        {name: store(val, training=False) for name in data.val or data.train},
    )


def _inherited_schema(tokenizer: PreTrainedTokenizerBase, settings: EventsConfig) -> Schema:
    schema = schema_in(tokenizer)
    inputs = [column.name for column in schema.input_columns]
    if settings.inputs != inputs:
        raise UserError(f"the model reads {', '.join(inputs)}; set data.events.inputs to those")
    for column in schema.columns:
        is_retyped = settings.types.get(column.name, column.kind) != column.kind
        if is_retyped or len(column.labels) > settings.max_categories:
            raise UserError(
                f"the model has {column.name} as a {column.kind} with {len(column.labels)} "
                "label(s); data.events.types and max_categories cannot change that"
            )
    return schema


def _find_source(source: SourceConfig, data: DataConfig) -> _TableSource:
    label = ", ".join(source.path)
    if label != BUILTIN_EVENTS:
        for location in filterfalse(is_local, source.path):
            raise UserError(
                f"no file, folder or glob matches {location}, and events are read from those"
            )
    listing = list_files(source, data)
    listing.report(label)
    files = [PinnedFile.of(path) for path in listing.files]
    found = _TableSource(
        label, files, source.encoding or data.encoding, source.quotes or data.quotes
    )
    check_keys(source, [found.keys_read()])
    return found


def _build(
    data: DataConfig,
    sources: list[_TableSource],
    schema: Schema | None,
    training: bool,
    inputs_only: bool,
    folder: Path,
) -> None:
    notes: list[str] = []
    stores = []
    holds_out = training and len(sources) == 1
    for number, source in enumerate(sources):
        with tempfile.TemporaryDirectory(dir=folder) as scratch_name:
            scratch = Path(scratch_name)
            if training and data.val and number == 0:
                events = _read_apart(source, sources[1], data.events, schema, scratch, notes)
            else:
                events = _read(source, data.events, schema, scratch, notes, inputs_only)
            sequences = find_sequences(events)
            lengths = np.diff(sequences.offsets)
            kept = training_lengths(sequences, data) if holds_out else lengths
            if holds_out and np.array_equal(kept, lengths):
                raise UserError(
                    f"{source.label} has no events to hold out: a split by time needs a sequence "
                    "of two, and one by sequence two sequences; see data.events.sequence and split"
                )
            schema = fit_schema(schema, events, sequences, kept, data, scratch)
            values = write_values(folder / f"{number}.values", events, schema, notes, source.label)
        stores.append(write_part(folder, str(number), sequences, np.zeros_like(kept), kept, values))
        if holds_out:
            stores.append(write_part(folder, "0.held", sequences, kept, lengths, values))
    for source in sources:
        for file in source.files:
            file.check()
    assert schema is not None
    schema.tokenizer().save_pretrained(folder / "tokenizer")
    write_index(folder, StoreIndex(stores, notes))


def _read_apart(
    source: _TableSource,
    val: _TableSource,
    settings: EventsConfig,
    schema: Schema | None,
    scratch: Path,
    notes: list[str],
) -> Sorted:
    """Return the training events, without those that are also for validation."""
    nothing_left = UserError(
        f"{source.label} has no events left to train on beside those for validation; give a "
        "data.val that differs from it"
    )
    held_hashes = {file.sha256 for file in val.files}
    files = [file for file in source.files if file.sha256 not in held_hashes]
    if source.files and not files:
        raise nothing_left
    if repeated := len(source.files) - len(files):
        notes.append(f"left out {repeated} file(s) that are also in data.val")
    events = _read(source._replace(files=files), settings, schema, scratch, notes)
    if not settings.order:  # then nothing tells one event from another of the same values
        return events
    val_scratch = scratch / "val"
    val_scratch.mkdir()
    typed_alike = settings.model_copy(update={"types": events.kinds})
    held = _read(val, typed_alike, schema, val_scratch, notes=[])
    kept, removed = remove_events(events, held, scratch)
    if not kept:
        raise nothing_left
    if removed:
        notes.append(f"left out {removed:,} training event(s) that are also in data.val")
    return events


def _read(
    source: _TableSource,
    settings: EventsConfig,
    schema: Schema | None,
    scratch: Path,
    notes: list[str],
    inputs_only: bool = False,
) -> Sorted:
    surveys = [Survey(table, settings) for table in source.tables(_wanted(settings, inputs_only))]
    surveys = [survey for survey in surveys if survey.rows]
    if not surveys:
        raise UserError(f"{source.label} holds no events")
    for column in settings.order:
        _check_alike(surveys, column)
    kinds = {column.name: column.kind for column in schema.columns} if schema else {}
    for name in settings.columns:
        if name not in kinds:
            kinds[name] = settings.types.get(name) or _kind(surveys, name)
    return sort_events(surveys, kinds, settings, scratch, notes)


def _wanted(settings: EventsConfig, inputs_only: bool) -> Wanted:
    by_key = {
        "targets": [] if inputs_only else settings.targets,
        "inputs": settings.inputs,
        "order": settings.order,
        "sequence": [settings.sequence] if settings.sequence else [],
    }
    return {column: key for key, columns in by_key.items() for column in columns}


def _check_alike(surveys: list[Survey], column: str) -> None:
    """Refuse a column to sort by that has dates in one file and numbers in another."""
    files = {survey.is_dated(column): survey.table.place.rpartition(",")[0] for survey in surveys}
    if len(files) > 1:
        raise UserError(
            f"the column {column!r} has dates in {files[True]}, but numbers in {files[False]}; "
            "make them alike"
        )


def _kind(surveys: list[Survey], column: str) -> Kind:
    return "real" if any(survey.kind(column) == "real" for survey in surveys) else "category"
