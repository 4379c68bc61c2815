"""Rows that a program gives in place of a file.

They are written to the cache as a file that is named for its content, and from then on are read as
any file is. So a run's folder holds none of their text, and the same rows give the same config.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from moe_train.config.data import SourceConfig
from moe_train.errors import UserError, first_line
from moe_train.files import flush_to_disk, sha256

if TYPE_CHECKING:
    from datasets import Dataset

Rows: TypeAlias = "Dataset | Sequence[Mapping[str, Any]]"
GivenData: TypeAlias = "str | os.PathLike[str] | Rows | Sequence[str | os.PathLike[str] | Dataset]"

_STORED_NAME = re.compile(r"rows-[0-9a-f]{32}\.(jsonl|parquet)")
_PATH_SIGNS = re.compile(r"[/*]|\.\w{1,8}\Z")
_GROUP_ROWS = 1024


def with_stored_rows(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's settings with a path wherever `data.train` or `data.val` has rows."""
    data = settings.get("data")
    if not isinstance(data, Mapping):
        return dict(settings)
    parts = {key: _with_paths(data[key], f"data.{key}") for key in ("train", "val") if key in data}
    return {**settings, "data": {**data, **parts}}


def _with_paths(sources: object, key: str) -> object:
    """Store the rows in one source, or in a mapping of named ones."""
    if sources is None or isinstance(sources, str | os.PathLike | SourceConfig):
        return sources
    if not isinstance(sources, Mapping) or _is_of_datasets(sources, "DatasetDict"):
        return as_locations(sources, key)
    if "path" in sources:
        return {**sources, "path": _with_paths(sources["path"], f"{key}.path")}
    if sources.keys() & SourceConfig.model_fields:
        return sources
    return {name: _with_paths(source, f"{key}.{name}") for name, source in sources.items()}


def as_locations(data: object, name: str = "data") -> list[str]:
    """Return the paths of whatever a user gave as data. Errors call it `name`."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if not isinstance(data, list | tuple) or _holds_rows(data):
        return [store_rows(data, name)]
    if any(map(_is_prose, data)):
        raise UserError(
            f"{name} is a list of strings, which are paths, and some lead to no file. To give the "
            'text itself, write each row as {"text": ...}'
        )
    items = enumerate(data)
    return [path for number, item in items for path in as_locations(item, f"{name}[{number}]")]


def _holds_rows(items: Sequence[object]) -> bool:
    """Tell a list of rows from a list of paths or datasets."""
    return any(isinstance(item, Mapping | list | tuple) for item in items)


def _is_prose(item: object) -> bool:
    """Return whether an item can only be text, so that the error need not repeat it as a path."""
    if not isinstance(item, str) or os.path.exists(item):  # noqa: PTH110
        return False
    return "\n" in item or (" " in item and not _PATH_SIGNS.search(item))


def store_rows(rows: object, name: str) -> str:
    """Write a `datasets.Dataset` or a list of rows to the cache, and return the file's path."""
    if _is_of_datasets(rows, "Dataset"):
        dataset: Any = rows
        if dataset.format["type"] == "custom":  # only its rows show what `with_transform` does
            return _store(partial(_write_json_lines, dataset, name), ".jsonl")
        return _store(partial(_write_parquet, dataset, name), ".parquet")
    if isinstance(rows, list | tuple):
        return _store(partial(_write_json_lines, rows, name), ".jsonl")
    raise UserError(f"{name} is {_wrong_type(rows)}")


def _wrong_type(value: Any) -> str:
    kind = type(value).__name__
    if _is_of_datasets(value, "DatasetDict") or _is_of_datasets(value, "IterableDatasetDict"):
        splits = ", ".join(map(str, value))
        return f'a {kind}, with the splits {splits}; give one of them, as in dataset["train"]'
    if _is_of_datasets(value, "IterableDataset"):
        return f"an {kind}, which may have no end; give list(dataset.take(N)), or a Dataset"
    return f"of the type {kind}; give a path, a list of paths, a datasets.Dataset or a list of rows"


def _is_of_datasets(value: object, class_name: str) -> bool:
    """Test for one of that library's classes, without the second that importing it takes."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(value, getattr(datasets, class_name))


def rows_root() -> Path:
    from moe_train_kernels.machine import cache_root  # which imports torch

    return cache_root() / "rows"


def is_stored_rows(path: Path) -> bool:
    return bool(_STORED_NAME.fullmatch(path.name))


def _store(write: Callable[[IO[bytes]], None], suffix: str) -> str:
    """Give a file its name once it is whole. Several ranks may store the same rows at once."""
    root = rows_root().absolute()
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=root) as scratch:
            draft = Path(scratch, "draft")
            draft.touch(mode=0o600)  # the user never put this text on the disk for others to read
            with draft.open("wb") as file:
                write(file)
            checksum = sha256(draft)
            path = root / f"rows-{checksum[:32]}{suffix}"
            if not (path.is_file() and sha256(path) == checksum):
                flush_to_disk(draft)
                draft.replace(path)
    except OSError as error:
        raise UserError(
            f"cannot store the rows in {root}: {error.strerror or error}; set MOE_TRAIN_CACHE to a "
            "writable folder with room"
        ) from error
    return str(path)


def _write_json_lines(rows: Sequence[object], name: str, file: IO[bytes]) -> None:
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise UserError(
                f"{name}[{number}] is of the type {type(row).__name__}; a row is a mapping "
                'such as {"text": ...} or {"messages": [...]}'
            )
        try:
            line = json.dumps(row, ensure_ascii=False, default=as_json).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{name}[{number}] cannot be stored: {first_line(error)}") from error
        file.write(line + b"\n")


def as_json(value: object) -> object:
    """Return a value that `json` cannot write as one that it can, or raise a TypeError."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, date):
        return value.isoformat()
    if hasattr(value, "tolist"):  # an array, a tensor, or one of their numbers
        return value.tolist()
    raise TypeError(f"it holds a value of the type {type(value).__name__}; remove that field")


def _write_parquet(dataset: "Dataset", name: str, file: IO[bytes]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not dataset.format["output_all_columns"]:
        dataset = dataset.select_columns(dataset.format["columns"])
    schema = dataset.data.schema.remove_metadata()
    try:
        with pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
            for table in dataset.with_format("arrow").iter(_GROUP_ROWS):
                # In one piece, so that the file is the same however the dataset was made.
                writer.write_table(table.combine_chunks())
    except pa.ArrowException as error:
        raise UserError(
            f"{name} cannot be stored: {first_line(error)} Remove that column, or give a list of "
            "its rows"
        ) from error
