"""Datasets on the Hugging Face hub."""

from collections.abc import Iterator
from pathlib import Path

from moe_train.data.readers.formats import Document, as_document
from moe_train.data.readers.rows import read_row, require_fields
from moe_train.errors import UserError


class HubDataset:
    def __init__(self, name: str, subset: str | None, split: str, text_field: str) -> None:
        import datasets

        self._place = f"the hub dataset {name}"
        try:
            self._dataset = datasets.load_dataset(name, subset, split=split)
        except Exception as error:  # the hub's clients share no narrower base class
            reason = str(error).strip().partition("\n\n")[0]
            raise UserError(
                f"{name} is no file or folder here, and did not load as a hub dataset: {reason}"
            ) from error
        self._columns = require_fields(self._dataset.column_names, text_field, self._place)
        self._split, self._field = split, text_field

    def fingerprint(self) -> str:
        # The cache's folders are named for the dataset, its subset and its revision.
        files = [Path(file["filename"]).parts[-5:] for file in self._dataset.cache_files]
        return repr((files, self._split, len(self._dataset), self._field))

    def documents(self) -> Iterator[Document]:
        for number, row in enumerate(self._dataset.select_columns(self._columns), 1):
            yield as_document(read_row(row, self._field, f"{self._place}, row {number}"))
