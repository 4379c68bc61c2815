"""What a run's data is made of: text, unless an extension has a modality of its own."""

from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig, SourceConfig
from moe_train.config.extensions import chosen_by, marked_in
from moe_train.data.store import Store, StoreInfo, TokenStore
from moe_train.data.store_hash import matches_files
from moe_train.data.writer import Bounds, Writing, write_store
from moe_train.errors import UserError


class FileOptions(NamedTuple):
    """How to read given files. A setting that is None stays as the run had it."""

    text_field: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    date_format: str | None = None


class Modality:
    """Text. A subclass changes how documents are stored, or is also a `CorpusBuilder`."""

    is_text = True  # so it may have conversations and token files
    reads_bytes = False  # whether a file of no stated format is one document of any bytes
    shapes_model = False  # whether the model's shape follows from the data, at one fixed length
    store_class: type[Store] = TokenStore

    def vocabulary_name(self, data: DataConfig) -> str:
        return data.tokenizer

    def backbone_settings(self, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
        """Return what the config of a new model records about its inputs."""
        return {}

    def settings_for_new_data(
        self, data: DataConfig, trained_on: SourceConfig, options: FileOptions
    ) -> dict[str, Any]:
        """Return the keys of a run's `data` section that change when it reads other files."""
        if options.decimal or options.date_format:
            raise UserError("a decimal mark and a date format have no effect on this model's data")
        return {"format": "auto", "token_dtype": data.token_dtype or trained_on.token_dtype}

    def write_store(self, folder: Path, bounds: Bounds, writing: Writing) -> StoreInfo:
        """Write the files of a `store_class` with those documents."""
        return write_store(folder, bounds, writing)

    def is_intact(self, folder: Path, info: StoreInfo) -> bool:
        """Return whether a store's files are those that its hash was taken of."""
        return matches_files(folder, info)


def modality_of(data: DataConfig, tokenizer: PreTrainedTokenizerBase | None = None) -> Modality:
    """Return the modality that the settings choose, or else the one that made the tokenizer."""
    extension = chosen_by(data, "data.")
    if extension is None and tokenizer is not None:
        extension = marked_in(tokenizer.init_kwargs)
    if extension is None or extension.modality is None:
        return Modality()
    modality: Modality = extension.load("modality")()
    return modality
