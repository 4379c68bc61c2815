"""Finds a source's token files, and makes its training and validation stores of them."""

import logging
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig, SourceConfig
from moe_train.data.sources import find_files, is_local
from moe_train.data.tokenised.formats import is_described, open_token_file
from moe_train.data.tokenised.shard import Shard, Vocabulary, open_shard
from moe_train.data.tokenised.store import ShardStore, Stretch
from moe_train.data.tokenizer import boundary_ids, is_bits, start_ids, vocabulary_size
from moe_train.errors import UserError

logger = logging.getLogger(__name__)

_SUFFIXES = (".bin", ".npy", ".idx")
_BYTES_PER_TOKEN = 4  # of typical text, for `data.val_max_bytes`
_HELD_SHARDS = 16  # with more, each tail would be too short for whole documents


class TokenSource(NamedTuple):
    label: str
    shards: list[Shard]  # in order of content, so that names do not matter
    tokenizer: PreTrainedTokenizerBase

    def form(self) -> str:
        forms = Counter(f"{s.file.form} files of {s.file.dtype.name}" for s in self.shards)
        return ", ".join(f"{form} ({count:,})" for form, count in forms.most_common())

    def without(self, val: Collection["TokenSource"]) -> ShardStore:
        """All of it, but for the files that those have too."""
        held = {shard.checksum for source in val for shard in source.shards}
        kept = [shard for shard in self.shards if shard.checksum not in held]
        if removed := len(self.shards) - len(kept):
            logger.warning("%s: left out %d file(s) that are also in data.val", self.label, removed)
        return self._store([Stretch(shard, 0, shard.tokens) for shard in kept])

    def split(self, data: DataConfig) -> tuple[ShardStore, ShardStore]:
        """For training and validation. That is the tails of the first few shards."""
        distinct = {shard.checksum: shard for shard in self.shards}.values()
        wanted = data.val_fraction * sum(shard.tokens for shard in distinct)
        budget = min(wanted, data.val_max_bytes / _BYTES_PER_TOKEN)
        chosen: list[Shard] = []
        tokens = 0
        for shard in distinct:
            if len(chosen) < _HELD_SHARDS or tokens * data.val_fraction < budget:
                chosen.append(shard)
                tokens += shard.tokens
        cuts = {s.checksum: _cut(s, max(1, int(budget * s.tokens / tokens))) for s in chosen}
        train = [Stretch(s, 0, cuts.get(s.checksum, s.tokens)) for s in self.shards]
        val = [Stretch(s, cuts[s.checksum], s.tokens) for s in chosen]
        return self._store([stretch for stretch in train if stretch.stop]), self._store(val)

    def _store(self, stretches: list[Stretch]) -> ShardStore:
        if not stretches:
            raise UserError(
                f"{self.label} has no tokens left to train on beside those for validation; add "
                "tokens, or give a data.val that differs from it"
            )
        return ShardStore(stretches, self.tokenizer)


def _cut(shard: Shard, tail: int) -> int:
    """Where a tail of about that length begins: with a document, unless a long one is there."""
    offsets, place = shard.offsets(), shard.tokens - tail
    after = offsets.searchsorted(place, side="right")
    nearest = min(offsets[after - 1 : after + 1].tolist(), key=lambda start: abs(start - place))
    return nearest if nearest and abs(nearest - place) < tail else place


def is_tokenised(
    source: SourceConfig, data: DataConfig, tokenizer: PreTrainedTokenizerBase | None
) -> bool:
    """With `auto`, only if every file is named as token files are, and its type is known."""
    if (kind := source.format or data.format) != "auto":
        return kind == "tokens"
    if is_bits(tokenizer) or not all(map(is_local, source.path)):
        return False
    files = [file for location in source.path for file in find_files(location)]
    if not all(file.suffix.lower() in _SUFFIXES for file in files):
        return False
    return bool(source.token_dtype or data.token_dtype) or all(map(is_described, _arrays(files)))


def open_source(
    source: SourceConfig, data: DataConfig, tokenizer: PreTrainedTokenizerBase | None
) -> TokenSource:
    label = ", ".join(source.path)
    if tokenizer is None or is_bits(tokenizer):
        raise UserError(f"{label} holds token ids; set data.tokenizer to the one that made them")
    paths = dict.fromkeys(path for location in source.path for path in _token_files(location))
    files = [open_token_file(path, source.token_dtype or data.token_dtype) for path in paths]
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


def _token_files(location: str) -> list[Path]:
    if not is_local(location):
        raise UserError(
            f"the format is tokens, but {location} is no file, folder or glob here; name token "
            "files, or give that source `format: auto`"
        )
    files = find_files(location)
    named = [file for file in files if file.suffix.lower() in _SUFFIXES]
    if named and (others := sorted(set(files) - set(named))):
        logger.warning(
            "%s: left out %d file(s) that are not .bin or .npy, such as %s",
            *(location, len(others), others[0].name),
        )
    return _arrays(named or files)


def _arrays(files: list[Path]) -> list[Path]:
    """An `.idx` stands for its `.bin`."""
    arrays = {".idx": ".bin", ".IDX": ".BIN"}
    return [file.with_suffix(arrays.get(file.suffix, file.suffix)) for file in files]
