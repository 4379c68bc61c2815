"""Datasets on the Hugging Face hub."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from moe_train.config.data import SourceConfig
from moe_train.data.readers.formats import Document, as_document
from moe_train.data.readers.rows import Records, RowReader
from moe_train.errors import UserError


class HubDataset:
    def __init__(self, name: str, source: SourceConfig) -> None:
        self._place = f"the hub dataset {name}"
        self._dataset = _load(name, source, source.split)
        self._split = source.split

    def fingerprint(self) -> str:
        # The cache's folders are named for the dataset, its subset and its revision.
        files = [Path(file["filename"]).parts[-5:] for file in self._dataset.cache_files]
        return repr((files, self._split, len(self._dataset)))

    def documents(self, reader: RowReader) -> Iterator[Document]:
        return map(as_document, reader.read(self.records(reader)))

    def records(self, reader: RowReader) -> Records:
        from moe_train.data.readers.arrow import BATCH_ROWS, batch_records  # and so pyarrow

        columns = reader.select(self._dataset.column_names, self._place)
        # As Arrow has them: `datasets` would decode pictures and sounds, only to have them refused.
        tables = self._dataset.select_columns(columns).with_format("arrow").iter(BATCH_ROWS)
        batches = (batch for table in tables for batch in table.to_batches())
        return batch_records(batches, self._place)

    def keys(self, rows: RowReader) -> Collection[str]:
        return "text_field", "rename", "revision"


def hub_splits(name: str, source: SourceConfig) -> list[str]:
    return list(map(str, _load(name, source, None)))


def _load(name: str, source: SourceConfig, split: str | None) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, source.subset, split=split, revision=source.revision)
    except Exception as error:  # the hub's clients share no narrower base class
        reason = str(error).strip().partition("\n\n")[0]
        raise UserError(
            f"{name} is no file or folder here, and did not load as a hub dataset: {reason}"
        ) from error
