"""Finds a source's token files, and makes its training and validation stores of them."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig, SourceConfig
from moe_train.data.listing import Listing, list_files
from moe_train.data.locations import is_local
from moe_train.data.modality import modality_of
from moe_train.data.overlap import Held, HeldOut
from moe_train.data.side_files import TOKEN_SUFFIXES
from moe_train.data.source_keys import check_keys
from moe_train.data.tokenised.formats import TokenFile, is_described, open_token_file
from moe_train.data.tokenised.shard import TokenShard, Vocabulary, open_shard
from moe_train.data.tokenised.store import ShardStore, Stretch
from moe_train.data.tokenizer import boundary_ids, start_ids, vocabulary_size
from moe_train.errors import UserError
from moe_train.files import user_path

logger = logging.getLogger(__name__)

_LOSS_MASK = re.compile(r"(labels?|loss)_masks?.*\.(npy|bin)$|\.ds\.loss$", re.IGNORECASE)
_BYTES_PER_TOKEN = 4  # of typical text, for `data.val_max_bytes`
_HELD_SHARDS = 16  # with more, each tail would be too short for whole documents


class TokenSource(NamedTuple):
    label: str
    shards: list[TokenShard]  # in order of content, so that names do not matter
    tokenizer: PreTrainedTokenizerBase

    def form(self) -> str:
        forms = Counter(f"{s.file.form} files of {s.file.dtype.name}" for s in self.shards)
        return ", ".join(f"{form} ({count:,})" for form, count in forms.most_common())

    def keys_read(self, data: DataConfig) -> list[str]:
        return [key for shard in self.shards for key in _dtype_key(shard.file, data)]

    def whole(self) -> list[Stretch]:
        return [Stretch(shard, 0, shard.tokens) for shard in self.shards]

    def without(self, held: HeldOut) -> ShardStore:
        """Return all of it, but for every copy of what is held out."""
        whole = [part.documents.key() for part in held.parts if not (part.first or part.tail)]
        shards = [shard for shard in self.shards if shard.key() not in whole]
        return self.store([kept for s in shards for kept in _around(s, held.tails_in(s))])

    def tails(self, data: DataConfig) -> list[Stretch]:
        """Return what to validate on without `data.val`: the tails of the first few shards."""
        distinct = {shard.checksum: shard for shard in self.shards}.values()
        wanted = data.val_fraction * sum(shard.tokens for shard in distinct)
        budget = min(wanted, data.val_max_bytes / _BYTES_PER_TOKEN)
        chosen: list[TokenShard] = []
        tokens = 0
        for shard in distinct:
            if len(chosen) < _HELD_SHARDS or tokens * data.val_fraction < budget:
                chosen.append(shard)
                tokens += shard.tokens
        sizes = (max(1, int(budget * shard.tokens / tokens)) for shard in chosen)
        return [Stretch(s, _cut(s, size), s.tokens) for s, size in zip(chosen, sizes, strict=True)]

    def store(self, stretches: list[Stretch]) -> ShardStore:
        if not stretches:
            raise UserError(
                f"{self.label} has no tokens left to train on beside those for validation; add "
                "tokens, or give a data.val that differs from it"
            )
        return ShardStore(stretches, self.tokenizer)


def as_held(tail: Stretch) -> Held:
    offsets = tail.shard.offsets()
    first = int(offsets.searchsorted(tail.first, side="right")) - 1
    is_whole = offsets[first] == tail.first
    return Held(tail.shard, first, None if is_whole else int(offsets[first + 1]) - tail.first)


def _around(shard: TokenShard, tails: dict[int, int | None]) -> Iterator[Stretch]:
    """Yield the stretches between those documents, or their tails. Their numbers ascend."""
    offsets = shard.offsets()
    first = 0
    for number, tail in tails.items():
        begins, ends = offsets[number : number + 2].tolist()
        if (stop := ends - tail if tail else begins) > first:
            yield Stretch(shard, first, stop)
        first = ends
    if first < shard.tokens:
        yield Stretch(shard, first, shard.tokens)


def _cut(shard: TokenShard, tail: int) -> int:
    """Return where a tail of about that length begins: with a document, unless that is long."""
    offsets = shard.offsets()
    place = shard.tokens - tail
    after = offsets.searchsorted(place, side="right")
    nearest = min(offsets[after - 1 : after + 1].tolist(), key=lambda start: abs(start - place))
    return nearest if nearest and abs(nearest - place) < tail else place


def is_tokenised(
    source: SourceConfig, data: DataConfig, tokenizer: PreTrainedTokenizerBase | None
) -> bool:
    """Return whether it is token files. With `auto`, each one's name and type must show that."""
    if (kind := source.format or data.format) != "auto":
        return kind == "tokens"
    if not modality_of(data, tokenizer).is_text or not all(map(is_local, source.path)):
        return False
    files = list_files(source, data).files
    if not all(file.suffix.lower() in TOKEN_SUFFIXES for file in files):
        return False
    return bool(source.token_dtype or data.token_dtype) or all(map(is_described, _arrays(files)))


def open_token_source(
    source: SourceConfig, data: DataConfig, tokenizer: PreTrainedTokenizerBase | None
) -> TokenSource:
    label = ", ".join(source.path)
    if tokenizer is None or not modality_of(data, tokenizer).is_text:
        raise UserError(f"{label} holds token ids; set data.tokenizer to the one that made them")
    if data.pairs:
        raise UserError(
            f"{label} holds token files, which have no preference pairs; give rows with a chosen "
            "and a rejected answer"
        )
    listing = list_token_files(source, data)
    _check_no_masks(listing)
    listing.report(label)
    files = [
        open_token_file(path, source.token_dtype or data.token_dtype) for path in listing.files
    ]
    check_keys(source, ({"format", *_dtype_key(file, source)} for file in files))
    for file in files:
        _check_width(file, tokenizer)
    return index_files(label, files, tokenizer)


def _dtype_key(file: TokenFile, settings: SourceConfig | DataConfig) -> list[str]:
    """Return the key if it agrees with the file's type, which a header or an `.idx` may state."""
    return ["token_dtype"] if file.dtype.name == settings.token_dtype else []


def _check_no_masks(listing: Listing) -> None:
    for path in listing.files + listing.unread:
        if _LOSS_MASK.search(path.name):
            raise UserError(
                f"{path} says which tokens are to be learnt, but all of a token file's are; give "
                "rows with input_ids and labels or, to learn every token, a glob of the ids' files"
            )


def _check_width(file: TokenFile, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse too narrow a type: ids that were halved, or that overflowed, all pass for tokens.

    Added tokens do not count, so that a file of bytes may lack the end token.
    """
    largest = np.iinfo(file.dtype).max
    if largest >= tokenizer.vocab_size - 1:
        return
    remedy = "data.token_dtype to the type that it was written with, or " * (file.form == "flat")
    raise UserError(
        f"{file.path} is read as {file.dtype.name}, which cannot hold the tokenizer's "
        f"{len(tokenizer):,} ids; set {remedy}data.tokenizer to the one that made it"
    )


def index_files(
    label: str, files: list[TokenFile], tokenizer: PreTrainedTokenizerBase
) -> TokenSource:
    boundaries = boundary_ids(tokenizer)
    vocabulary = Vocabulary(vocabulary_size(tokenizer), boundaries, start_ids(tokenizer))
    shards = [open_shard(file, vocabulary) for file in files]
    if empty := [shard.file.path for shard in shards if not shard.tokens]:
        if len(empty) == len(shards):
            raise UserError(f"{label} holds no tokens")
        logger.warning("%s: %d file(s) have no tokens, such as %s", label, len(empty), empty[0])
    if all(shard.documents <= 1 for shard in shards):
        logger.warning(
            "%s: no end token (id %d) divides its files, so each is one document; if that is not "
            "meant, set data.tokenizer to the one that made them",
            *(label, boundaries[1]),
        )
    kept = sorted((shard for shard in shards if shard.tokens), key=lambda shard: shard.checksum)
    return TokenSource(label, kept, tokenizer)


def list_token_files(source: SourceConfig, data: DataConfig) -> Listing:
    """List a source's token files. Where some are named as such, the others are left unread."""
    for location in filterfalse(is_local, source.path):
        raise UserError(
            f"the format is tokens, but {location} is no file, folder or glob here; name token "
            "files, or give that source `format: auto`"
        )
    listing = list_files(source, data)
    given = {user_path(location) for location in source.path}
    named = {file for file in listing.files if file.suffix.lower() in TOKEN_SUFFIXES}
    others = sorted(set(listing.files) - named - given) if named else []
    files = _arrays(sorted(set(listing.files) - set(others)))
    return listing._replace(files=list(dict.fromkeys(files)), unread=listing.unread + others)


def _arrays(files: list[Path]) -> list[Path]:
    """Replace each `.idx` with its `.bin`."""
    arrays = {".idx": ".bin", ".IDX": ".BIN"}
    return [file.with_suffix(arrays.get(file.suffix, file.suffix)) for file in files]
