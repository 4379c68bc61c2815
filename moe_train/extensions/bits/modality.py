"""How files become stores of bits."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from moe_train.data.modality import Modality
from moe_train.data.store import StoreInfo
from moe_train.data.tokenizer import spelling_tokenizer
from moe_train.data.writer import Bounds, Writing
from moe_train.extensions.bits.codec import SPELLINGS
from moe_train.extensions.bits.store import BitStore, store_hash, write_bit_store


def bit_tokenizer() -> PreTrainedTokenizerBase:
    return spelling_tokenizer(SPELLINGS, bits=True)


class Bits(Modality):
    is_text = False
    reads_bytes = True
    store_class = BitStore

    def backbone_settings(self, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
        return {"bits": True}

    def write_store(self, folder: Path, bounds: Bounds, writing: Writing) -> StoreInfo:
        return write_bit_store(folder, bounds, writing)

    def is_intact(self, folder: Path, info: StoreInfo) -> bool:
        return store_hash(folder / info.name) == info.sha256
