"""What llama.cpp's converter needs, beyond tokenizer.json, to split text as the run did."""

import json
import shutil
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from moe_train.errors import UserError
from moe_train.files import anchored
from moe_train.loading.files.model_files import ModelFiles
from moe_train.loading.run_source import RunSource
from moe_train.loading.source import ModelSource

_PIECES = "tokenizer.model"


def splits_as_gpt2(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether it splits text as `bpe` does, or like `bytes` has no merges to mind it."""
    if not tokenizer.is_fast:
        return False
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    split = rules["pre_tokenizer"] or {}
    if rules["normalizer"] or split.get("type") != "ByteLevel" or split["add_prefix_space"]:
        return False
    return bool(split["use_regex"]) or not rules["model"].get("merges")


def add_sentencepiece(
    folder: Path, tokenizer: PreTrainedTokenizerBase, source: ModelSource
) -> None:
    """Add a SentencePiece tokenizer's file, whose scores llama.cpp needs and transformers drops."""
    if not (tokenizer.is_fast and getattr(tokenizer.backend_tokenizer.model, "byte_fallback", 0)):
        return
    shutil.copyfile(_find_pieces(source), folder / _PIECES)
    # With that file, the converter looks for the added tokens here alone.
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes())
    settings["added_tokens_decoder"] = {
        id_: {"content": token.content, "special": token.special}
        for id_, token in tokenizer.added_tokens_decoder.items()
    }
    path.write_text(json.dumps(settings), encoding="utf-8")


def _find_pieces(source: ModelSource) -> Path:
    """Look for the file where the tokenizer came from and, for an adapter, in its base model."""
    if isinstance(source, RunSource):
        name = anchored(source.settings.data.tokenizer)
        model = source.settings.model
        files = ModelFiles(name, model.pinned_revision if name == model.pretrained else None)
    else:
        files = ModelFiles(source.name, source.revision)
    need = f"llama.cpp needs the tokenizer's {_PIECES} to split text as training did"
    remedy = "Put it there, or use --format hf"
    try:
        pieces = files.find(_PIECES) or files.of_base_model().find(_PIECES)
    except UserError as error:
        raise UserError(f"{need}, and {files.name} does not give it ({error}). {remedy}") from error
    if pieces is None:
        raise UserError(f"{need}, and {files.name} does not give it. {remedy}")
    return pieces
