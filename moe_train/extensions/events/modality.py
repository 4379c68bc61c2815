"""How tables of events become a corpus. They go past the readers of text."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig, SourceConfig
from moe_train.data.corpus import Corpus
from moe_train.data.modality import FileOptions, Modality
from moe_train.data.store import Store, StoreInfo
from moe_train.errors import UserError
from moe_train.extensions.events.builder import open_events, prepare_events
from moe_train.extensions.events.schema import schema_in
from moe_train.extensions.events.store import store_hash
from moe_train.files import sha256


class EventTables(Modality):
    """It is a `CorpusBuilder`."""

    is_text = False
    shapes_model = True

    def vocabulary_name(self, data: DataConfig) -> str:
        return "events"

    def backbone_settings(self, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
        return {"events": schema_in(tokenizer).model_dump()}

    def settings_for_new_data(
        self, data: DataConfig, trained_on: SourceConfig, options: FileOptions
    ) -> dict[str, Any]:
        events = data.events.model_dump(mode="json")
        events["decimal"] = options.decimal or events["decimal"]
        events["date_format"] = options.date_format or events["date_format"]
        return {"encoding": trained_on.encoding or data.encoding, "events": events}

    def is_intact(self, folder: Path, info: StoreInfo) -> bool:
        stem = folder / info.name
        return store_hash(stem, sha256(stem.with_suffix(".values"))) == info.sha256

    def prepare_corpus(self, data: DataConfig, tokenizer: PreTrainedTokenizerBase | None) -> Corpus:
        if data.format != "events":
            raise UserError(
                "the run that this starts from is of events; give its data.format and data.events"
            )
        return prepare_events(data, tokenizer)

    def prepare_validation(
        self, data: DataConfig, tokenizer: PreTrainedTokenizerBase
    ) -> dict[str, Store]:
        return prepare_events(data, tokenizer, training=False).val

    def open_corpus(self, folder: Path, data: DataConfig) -> Corpus:
        return open_events(folder, data)
