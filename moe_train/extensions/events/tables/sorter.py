"""Reads tables into one, sorted by sequence and order, through files and not through memory."""

import glob
from collections.abc import Callable, Iterator
from decimal import Context, Decimal
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from moe_train.config.events import EventsConfig, Kind
from moe_train.errors import UserError
from moe_train.extensions.events.tables.files import CHUNK, Chunk
from moe_train.extensions.events.tables.survey import Survey

_MEMORY = "400MB"  # beyond this the sort goes through the disk
_MOMENT, _NANOSECOND, _EXACT = pa.decimal128(38, 9), Decimal("1e-9"), Context(38)
_LARGEST = 1e28


class Sorted(NamedTuple):
    """A Parquet file with `sequence`, the order as `o0` and on, and the columns as `c0` and on."""

    path: Path
    kinds: dict[str, Kind]

    def batches(self, *columns: str) -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(self.path, pre_buffer=False) as file:
            yield from file.iter_batches(CHUNK, columns=list(columns) or None)


def database(scratch: Path) -> Any:
    settings = {
        "memory_limit": _MEMORY,
        "temp_directory": str(scratch),
        "threads": 2,
        "autoinstall_known_extensions": False,
    }
    connection = duckdb.connect(config=settings)  # type: ignore[arg-type]
    connection.execute("SET enable_progress_bar = false")
    return connection


def sort_events(
    surveys: list[Survey],
    kinds: dict[str, Kind],
    settings: EventsConfig,
    scratch: Path,
    notes: list[str],
) -> Sorted:
    """Sort the events. Those that tie are shuffled by a hash, and not left in their rows' order.

    It hashes more than their values, or their order would tell a model what comes next.
    """
    unsorted = scratch / "unsorted.parquet"
    path = scratch / "sorted.parquet"
    order = [f"o{number}" for number in range(len(settings.order) or 1)]
    values = [f"c{number}" for number in range(len(kinds))]
    types = [pa.float64() if kind == "real" else pa.string() for kind in kinds.values()]
    names = ["sequence", *order, *values]
    schema = pa.schema(zip(names, [pa.string(), *[_MOMENT] * len(order), *types], strict=True))
    done = 0
    with pq.ParquetWriter(unsorted, schema) as writer:
        for survey in surveys:
            for chunk in survey.table.chunks():
                columns = _typed(survey, chunk, kinds, settings, done)
                writer.write_batch(pa.record_batch(columns, schema))
                done += len(chunk.lines)
    keys = ", ".join(["sequence", *order])
    whole = ", ".join(schema.names)
    tie = f"md5(CAST(row({whole}, row_number() OVER (PARTITION BY {whole})) AS VARCHAR))"
    try:
        with database(scratch) as connection:
            table = connection.read_parquet(glob.escape(str(unsorted)), hive_partitioning=False)
            table.create_view("events")
            alike = f"SELECT count(*) n FROM events GROUP BY {keys} HAVING n > 1"
            query = f"SELECT coalesce(sum(n), 0) FROM ({alike})"
            [[tied]] = connection.execute(query).fetchall()
            sort_keys = f"{keys}, {tie}" if tied else keys
            connection.sql(f"SELECT * FROM events ORDER BY {sort_keys}").write_parquet(str(path))
    except duckdb.Error as error:
        raise UserError(f"cannot sort the events in {scratch}: {error}") from error
    if tied:
        notes.append(
            f"{tied:,} of {done:,} events share their order with another of their sequence, and "
            "are put in a random one; data.events.order can name further columns"
        )
    unsorted.unlink()
    return Sorted(path, kinds)


def remove_events(events: Sorted, held: Sorted, scratch: Path) -> tuple[int, int]:
    """Rewrite `events` without any that `held` has too. Counts those kept, and those removed."""
    rest = scratch / "rest.parquet"
    names = pq.read_schema(events.path).names
    is_same = " AND ".join(f"events.{name} IS NOT DISTINCT FROM held.{name}" for name in names)
    query = (
        f"SELECT {', '.join(names)} FROM events ANTI JOIN held ON {is_same} "
        "ORDER BY file_row_number"
    )
    try:
        with database(scratch) as connection:
            for name, table in (("events", events), ("held", held)):
                path = glob.escape(str(table.path))
                rows = connection.read_parquet(path, hive_partitioning=False, file_row_number=True)
                rows.create_view(name)
            connection.sql(query).write_parquet(str(rest))
    except duckdb.Error as error:
        raise UserError(f"cannot compare the events in {scratch}: {error}") from error
    total, kept = (pq.read_metadata(path).num_rows for path in (events.path, rest))
    rest.replace(events.path)
    return kept, total - kept


def _typed(
    survey: Survey, chunk: Chunk, kinds: dict[str, Kind], settings: EventsConfig, done: int
) -> list[pa.Array]:
    rows = len(chunk.lines)

    def refuse(column: str, cell: str, fault: str) -> UserError:
        line = chunk.lines[pc.index(chunk.cells[column], cell).as_py()]
        return UserError(f"{survey.table.place} {line}: the column {column!r} {fault}")

    def converted(column: str, read: Callable[[str], Any], kind: pa.DataType) -> pa.Array:
        if column not in chunk.cells:  # a target that `predict` does without
            return pa.array([read("")], kind).take(pa.repeat(0, rows))
        coded = chunk.cells[column].dictionary_encode()
        return pa.array(map(read, coded.dictionary.to_pylist()), kind).take(coded.indices)

    def numbers(column: str, as_type: Callable[[Decimal], Any], kind: pa.DataType) -> pa.Array:
        read = survey.number_reader(column)

        def checked(cell: str) -> Any:
            if (number := read(cell)) is not None and abs(number) > _LARGEST:
                raise refuse(column, cell, f"has {cell[:40]}, which is too large; scale it down")
            return None if number is None else as_type(number)

        return converted(column, checked, kind)

    if settings.sequence and pc.any(pc.equal(chunk.cells[settings.sequence], "")).as_py():
        fault = "is empty, but data.events.sequence needs it in every row"
        raise refuse(settings.sequence, "", fault)
    sequence = chunk.cells[settings.sequence] if settings.sequence else pa.repeat("", rows)
    order = [
        numbers(column, lambda n: n.quantize(_NANOSECOND, context=_EXACT), _MOMENT)
        for column in settings.order
    ]
    values = [
        numbers(column, float, pa.float64())
        if kind == "real"
        else converted(column, survey.label_reader(column), pa.string())
        for column, kind in kinds.items()
    ]
    return [sequence, *(order or [pa.array(range(done, done + rows)).cast(_MOMENT)]), *values]
