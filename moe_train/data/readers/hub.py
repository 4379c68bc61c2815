"""Datasets on the Hugging Face hub."""

from collections.abc import Iterator
from pathlib import Path

from moe_train.config.data import SourceConfig
from moe_train.data.readers.formats import Document, as_document
from moe_train.data.readers.json_values import without_nulls
from moe_train.data.readers.rows import RowReader
from moe_train.errors import UserError


class HubDataset:
    def __init__(self, name: str, source: SourceConfig) -> None:
        import datasets

        self._place = f"the hub dataset {name}"
        try:
            self._dataset = datasets.load_dataset(
                name, source.subset, split=source.split, revision=source.revision
            )
        except Exception as error:  # the hub's clients share no narrower base class
            reason = str(error).strip().partition("\n\n")[0]
            raise UserError(
                f"{name} is no file or folder here, and did not load as a hub dataset: {reason}"
            ) from error
        self._split = source.split

    def fingerprint(self) -> str:
        # The cache's folders are named for the dataset, its subset and its revision.
        files = [Path(file["filename"]).parts[-5:] for file in self._dataset.cache_files]
        return repr((files, self._split, len(self._dataset)))

    def documents(self, reader: RowReader) -> Iterator[Document]:
        columns = reader.select(self._dataset.column_names, self._place)
        # As Arrow has them: `datasets` would decode pictures and sounds, only to have them refused.
        batches = self._dataset.select_columns(columns).with_format("arrow").iter(256)
        rows = (row for batch in batches for row in batch.to_pylist())
        records = (
            ({name: without_nulls(cell) for name, cell in row.items()}, f"{self._place}, row {n}")
            for n, row in enumerate(rows, 1)
        )
        return map(as_document, reader.read(records))
