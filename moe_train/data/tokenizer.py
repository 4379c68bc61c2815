"""Trains, builds or loads the tokenizer. Each is an ordinary transformers tokenizer."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from moe_train.config.extensions import EXTENSIONS, marked_in
from moe_train.errors import UserError, first_line

logger = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"
SPELT_OUT = (
    "mention a special token, which is read as ordinary text; data.keep_special_tokens=true reads "
    "it as that token"
)
BUILT_IN = ("bpe", "bytes", *(extension.name for extension in EXTENSIONS if extension.tokenizer))
_NO_START = "starts_bare"  # saved with the tokenizer


def named_tokenizer(name: str) -> PreTrainedTokenizerBase | None:
    """Return the one that `data.tokenizer` names, or None for `bpe`, which is not trained yet."""
    if name == "bpe":
        return None
    for extension in EXTENSIONS:
        if extension.tokenizer and extension.name == name:
            return extension.load("tokenizer")()
    advice = f"data.tokenizer must be {', '.join(BUILT_IN)}, or a tokenizer's folder or hub id"
    return _byte_tokenizer() if name == "bytes" else read_tokenizer(name, advice=advice)


def spelling_tokenizer(spellings: list[str], **marks: object) -> PreTrainedTokenizerBase:
    """Make a tokenizer that is no text's.

    Its last token ends a document, and it saves the `marks`.
    """
    vocabulary = {spelling: id_ for id_, spelling in enumerate(spellings)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, spellings[-1]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=spellings[-1], **marks)


def train_bpe(texts: Iterable[str], vocab_size: int) -> PreTrainedTokenizerBase:
    """Train a byte-level BPE, so that any text round-trips."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return _wrap(tokenizer)


def read_bpe(path: Path) -> PreTrainedTokenizerBase:
    """Read a BPE from the file that its backend saved."""
    return _wrap(Tokenizer.from_file(str(path)))


def _byte_tokenizer() -> PreTrainedTokenizerBase:
    """Make a tokenizer whose ids 0 to 255 are the bytes of UTF-8. 256 ends a document."""
    vocabulary = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.add_special_tokens([END_OF_TEXT])
    return _wrap(tokenizer)


def _wrap(tokenizer: Tokenizer) -> PreTrainedTokenizerBase:
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=END_OF_TEXT,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        clean_up_tokenization_spaces=False,
    )


def read_tokenizer(
    name: str | Path,
    trusted: bool = False,
    revision: str | None = None,
    advice: str = "a model needs its tokenizer beside it",
) -> PreTrainedTokenizerBase:
    """Read a tokenizer from a folder or the hub. An error starts with `advice`."""
    fault = f"{advice}, but {name}"
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, trust_remote_code=trusted, revision=revision
        )
    except Exception as error:  # a damaged file can raise anything
        raise UserError(f"{fault} did not load: {first_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{fault} has no tokenizer files")  # transformers then makes an empty one
    if tokenizer.eos_token_id is None and tokenizer.sep_token_id is None:
        raise UserError(f"{name} has no token to end a document; give it eos_token")
    return tokenizer


def white_space_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids of the white space that commonly ends a document."""
    endings = tokenizer([" ", "\n", "\n\n", "\r\n"], add_special_tokens=False).input_ids
    return sorted({id_ for ids in endings for id_ in ids} - {tokenizer.unk_token_id})


def boundary_ids(tokenizer: PreTrainedTokenizerBase) -> tuple[int, int]:
    """Return the ids that start and end a document. They may be the same."""
    ends = [tokenizer.eos_token_id, tokenizer.sep_token_id]
    starts = [tokenizer.bos_token_id, tokenizer.cls_token_id, *ends]
    start, end = (next(id_ for id_ in ids if id_ is not None) for ids in (starts, ends))
    return start, end


def start_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return what training puts before a document."""
    return [] if tokenizer.init_kwargs.get(_NO_START) else [boundary_ids(tokenizer)[0]]


def _adds_start(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.encode("a")[:1] == [boundary_ids(tokenizer)[0]])


def keep_own_start(tokenizer: PreTrainedTokenizerBase) -> None:
    """Give a pretrained model's documents a start token only if its tokenizer gives them one."""
    if not _adds_start(tokenizer):
        tokenizer.init_kwargs[_NO_START] = True


def with_start(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Change the tokenizer to begin each text as training documents do, and return it."""
    is_text = marked_in(tokenizer.init_kwargs) is None
    if not (is_text and start_ids(tokenizer)) or _adds_start(tokenizer):
        return tokenizer
    if not tokenizer.is_fast:
        logger.warning(
            "documents begin with the token %d, but %s cannot be made to add it; put it before "
            "your prompts",
            start_ids(tokenizer)[0],
            type(tokenizer).__name__,
        )
        return tokenizer
    [id_] = start_ids(tokenizer)
    backend = tokenizer.backend_tokenizer
    start = tokenizer.convert_ids_to_tokens(id_)
    backend.post_processor = processors.TemplateProcessing(
        single=[start, "$A"], pair=[start, "$A", start, "$B"], special_tokens=[(start, id_)]
    )
    return tokenizer


def special_spellings(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    added = tokenizer.added_tokens_decoder.values()
    special = {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
    return re.compile("|".join(map(re.escape, sorted(special, key=lambda s: (-len(s), s)))))


def uses_special_tokens(
    text: str, special: re.Pattern[str], is_start: bool = True, is_end: bool = True
) -> bool:
    """Return whether a text is formatted with them. One that mentions one has it within a line.

    A piece of a document says whether it is the start or the end of that.
    """
    return bool(
        (is_start and special.match(text))
        or (is_end and re.search(rf"(?:{special.pattern})\Z", text))
        or re.search(rf"^(?:{special.pattern})$", text, re.MULTILINE)
    )


def vocabulary_size(tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the rows that an embedding needs: more than `len(tokenizer)` if the ids have gaps."""
    return int(max(tokenizer.get_vocab().values())) + 1


def token_dtype(tokenizer: PreTrainedTokenizerBase) -> str:
    return "<u2" if vocabulary_size(tokenizer) <= 2**16 else "<u4"


def encode(
    tokenizer: PreTrainedTokenizerBase, texts: list[str], keep_special: bool = False
) -> list[list[int]]:
    """Tokenise on all cores.

    A special token's spelling inside a text stays text, unless it is kept.
    """
    if _is_plain(type(tokenizer)):
        # The call below gives the same ids, but also finds each token's place in its text.
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = not keep_special
        return [
            encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)
        ]
    ids: list[list[int]] = tokenizer(
        texts,
        add_special_tokens=False,
        split_special_tokens=not keep_special,
        return_attention_mask=False,
        return_token_type_ids=False,
        verbose=False,
    )["input_ids"]
    return ids


def _is_plain(kind: type[PreTrainedTokenizerBase]) -> bool:
    """Return whether its calls go to a Rust backend with no code of its own on the way."""
    methods = "__call__", "_encode_plus"
    return all(getattr(kind, m, None) is getattr(PreTrainedTokenizerFast, m, m) for m in methods)


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else json.dumps(tokenizer.get_vocab(), sort_keys=True)
    template = tokenizer.chat_template or ""
    bounds = boundary_ids(tokenizer), start_ids(tokenizer)
    return hashlib.sha256(f"{bounds}{rules}{template}".encode()).hexdigest()
