"""What llama.cpp's converter needs, beyond tokenizer.json, to split text as the run did."""

import json
import shutil
from pathlib import Path

from transformers import PreTrainedTokenizerBase
from transformers.utils import cached_file

from moe_train.config.schema import Config
from moe_train.errors import UserError, first_line
from moe_train.files import anchored

_PIECES = "tokenizer.model"


def splits_as_gpt2(tokenizer: PreTrainedTokenizerBase) -> bool:
    """As `bpe` does, and `bytes`, where no merge could cross a split."""
    if not tokenizer.is_fast:
        return False
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    split = rules["pre_tokenizer"] or {}
    if rules["normalizer"] or split.get("type") != "ByteLevel" or split["add_prefix_space"]:
        return False
    return bool(split["use_regex"]) or not rules["model"].get("merges")


def add_sentencepiece(folder: Path, tokenizer: PreTrainedTokenizerBase, config: Config) -> None:
    """llama.cpp merges such a vocabulary by its scores, which transformers does not save."""
    if not (tokenizer.is_fast and getattr(tokenizer.backend_tokenizer.model, "byte_fallback", 0)):
        return
    name, model = anchored(config.data.tokenizer), config.model
    revision = model.pinned_revision if name == model.pretrained else None
    try:
        pieces = cached_file(name, _PIECES, revision=revision)
    except (OSError, ValueError) as error:
        raise UserError(
            f"llama.cpp needs the tokenizer's {_PIECES} to split text as training did, and {name} "
            f"does not give it ({first_line(error)}). Put it there, or use --format hf"
        ) from error
    shutil.copyfile(pieces, folder / _PIECES)
    # With that file, the converter looks for the added tokens here alone.
    settings = json.loads((path := folder / "tokenizer_config.json").read_bytes())
    settings["added_tokens_decoder"] = {
        id_: {"content": token.content, "special": token.special}
        for id_, token in tokenizer.added_tokens_decoder.items()
    }
    path.write_text(json.dumps(settings), encoding="utf-8")
