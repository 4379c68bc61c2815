"""Parquet files, refused before they can fill the memory."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from moe_train import limits
from moe_train.data.readers.arrow import BATCH_ROWS, batch_records, levels
from moe_train.data.readers.json_values import too_many_values
from moe_train.data.readers.rows import Records, RowReader
from moe_train.data.readers.streams import open_bytes, too_compressed
from moe_train.errors import UserError

_BATCH_BYTES = 2**26
_VALUE_BYTES = 8


def read_parquet(path: Path, reader: RowReader) -> Records:
    columns = reader.select(parquet_schema(path).names, str(path))
    return batch_records(parquet_batches(path, columns, BATCH_ROWS), str(path))


def parquet_schema(path: Path) -> pa.Schema:
    with _opened(path) as stream:
        return pq.read_schema(stream)


def parquet_batches(path: Path, columns: list[str], rows: int) -> Iterator[pa.RecordBatch]:
    """Yield batches of at most that many rows, and of fewer where they are large."""
    allowed = max(limits.ARCHIVE_BYTES, limits.ARCHIVE_RATIO * path.stat().st_size)
    with _opened(path) as stream:
        # Pre-buffering would keep all that has been read in memory.
        file = pq.ParquetFile(stream, pre_buffer=False)
        for group in range(file.num_row_groups):
            size = _decoded_size(stream, file, group, columns, allowed, path)
            if (allowed := allowed - size) < 0:
                raise too_compressed(path, "save it without dictionaries or compression")
            fitting = _BATCH_BYTES * file.metadata.row_group(group).num_rows // max(1, size)
            yield from file.iter_batches(max(1, min(rows, fitting)), [group], columns)


def _decoded_size(
    stream: IO[bytes], file: pq.ParquetFile, group: int, columns: list[str], most: int, path: Path
) -> int:
    """Return the bytes of a row group's columns with their repeats written out, or over `most`."""
    info = file.metadata.row_group(group)
    chunks = {
        number: info.column(number)
        for number in range(info.num_columns)
        if any(f"{info.column(number).path_in_schema}.".startswith(f"{name}.") for name in columns)
    }
    if sum(chunk.num_values for chunk in chunks.values()) > limits.ROW_VALUES * max(
        1, info.num_rows
    ):
        raise too_many_values(str(path))
    size = 0
    for number, chunk in chunks.items():
        width = max(_VALUE_BYTES, file.schema.column(number).length)  # which is 0 unless fixed
        size += max(chunk.total_uncompressed_size, width * chunk.num_values)
    for chunk in chunks.values():
        if size <= most and chunk.physical_type == "BYTE_ARRAY":
            leaf = [chunk.path_in_schema]
            # Read as a dictionary, repeats stay folded. Shared prefixes have no such form.
            folded = not any(name.startswith("DELTA") for name in chunk.encodings)
            if not (
                (folded and chunk.has_dictionary_page) or "DELTA_BYTE_ARRAY" in chunk.encodings
            ):
                continue
            column_file = pq.ParquetFile(
                stream, metadata=file.metadata, read_dictionary=leaf * folded, pre_buffer=False
            )
            size -= chunk.total_uncompressed_size
            for batch in column_file.iter_batches(2**14 if folded else 4, [group], leaf):
                if (size := size + _leaf_bytes(batch.column(0))) > most:
                    break
    return size


def _leaf_bytes(values: pa.Array) -> int:
    *_, leaf = levels(values)
    if not pa.types.is_dictionary(leaf.type):
        return int(leaf.nbytes)
    return int(pc.sum(pc.binary_length(leaf.dictionary).take(leaf.indices)).as_py() or 0)


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with open_bytes(path) as stream, tempfile.TemporaryFile() as unpacked:
        if not stream.seekable():
            shutil.copyfileobj(stream, unpacked)  # Parquet is read from its end
            stream = unpacked
        try:
            yield stream
        except (pa.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
            raise UserError(f"{path} is not a readable Parquet file: {error}") from error
