"""Datasets on the Hugging Face hub."""

from collections.abc import Iterator
from pathlib import Path

from moe_train.data.readers.formats import Document
from moe_train.data.readers.rows import cell_text, require_field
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
        self._field = require_field(self._dataset.column_names, text_field, self._place)
        self._split = split

    def fingerprint(self) -> str:
        # The cache's folders are named for the dataset, its subset and its revision.
        files = [Path(file["filename"]).parts[-5:] for file in self._dataset.cache_files]
        return repr((files, self._split, len(self._dataset), self._field))

    def documents(self) -> Iterator[Document]:
        batches = self._dataset.select_columns([self._field]).iter(batch_size=1024)
        cells = (cell for batch in batches for cell in batch[self._field])
        for number, cell in enumerate(cells, 1):
            yield (cell_text(cell, self._field, f"{self._place}, row {number}"),)
