"""Arrow files, as `datasets` saves them, and the rows of Arrow batches from any source."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from moe_train import limits
from moe_train.data.readers.formats import ARROW_MAGIC
from moe_train.data.readers.json_values import parsed, too_many_values, without_nulls
from moe_train.data.readers.rows import Records, RowReader
from moe_train.data.readers.streams import open_bytes
from moe_train.errors import UserError

BATCH_ROWS = 1024


def read_arrow(path: Path, reader: RowReader) -> Records:
    return batch_records(_batches(path, reader), str(path))


def _batches(path: Path, reader: RowReader) -> Iterator[pa.RecordBatch]:
    with open_bytes(path) as stream:
        if stream.peek(len(ARROW_MAGIC)).startswith(ARROW_MAGIC):  # type: ignore[attr-defined]
            stream.read(len(ARROW_MAGIC))
        try:
            batches = pa.ipc.open_stream(stream)
            columns = reader.select(batches.schema.names, str(path))
            for batch in batches:
                batch.validate(full=True)  # or damaged offsets would be followed out of bounds
                for first in range(0, len(batch), BATCH_ROWS):
                    yield batch.select(columns).slice(first, BATCH_ROWS)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not a readable Arrow file: {error}") from error


def batch_records(batches: Iterable[pa.RecordBatch], origin: str) -> Records:
    number = 0
    for batch in batches:
        rows = batch.to_struct_array()
        has_json = any(isinstance(level.type, pa.JsonType) for level in levels(rows))
        for row in _objects(rows, origin):
            number += 1
            place = f"{origin}, row {number}"
            cells = {name: without_nulls(cell) for name, cell in row.items()}
            yield _with_json(cells, rows.type, place) if has_json else cells, place


def _objects(rows: pa.StructArray, origin: str) -> Iterator[dict[str, Any]]:
    """Yield the rows a few at a time, since a value takes far more room as an object."""
    if sum(map(len, levels(rows))) <= limits.ROW_VALUES:
        yield from rows.to_pylist(maps_as_pydicts="strict")
    elif (half := len(rows) // 2) > 0:
        yield from chain(_objects(rows[:half], origin), _objects(rows[half:], origin))
    else:
        raise too_many_values(origin)


def _with_json(value: Any, kind: pa.DataType, place: str) -> Any:
    """Parse the strings of JSON in which `datasets` stores objects whose fields differ."""
    if isinstance(kind, pa.JsonType):
        return parsed(value, "a cell of the type JSON", place)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _with_json(item, kind.field(key).type, place) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json(item, kind.value_type, place) for item in value]
    return value


def levels(values: pa.Array) -> Iterator[pa.Array]:
    """Yield the array, and those inside it."""
    yield values
    if pa.types.is_map(values.type):
        values = values.view(pa.list_(values.values.type))
    if pa.types.is_nested(values.type):
        inner = values.flatten()
        for part in inner if pa.types.is_struct(values.type) else [inner]:
            yield from levels(part)
