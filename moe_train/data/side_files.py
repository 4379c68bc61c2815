"""Tells a folder's data from the files that only describe it, or that tools leave beside it."""

import re
from collections import Counter
from pathlib import Path

from moe_train.data.readers.formats import TABLE_FORMATS, TEXT_SUFFIXES, suffix_of, unread_format

TOKEN_SUFFIXES = (".bin", ".npy", ".idx", ".ds")

_SIDE_FILE = re.compile(
    # A repository's documents
    r"(readme|licen[cs]e|copying|notice|citation)([-_.]\w\w)?(\.(md|txt|rst|cff|bib))?"
    # Descriptions of a dataset, and the intermediate results of `datasets`
    r"|(dataset_infos?|dataset_dict|state|config|index|meta|metadata|stats|manifest)\.json"
    r"|meta\.pkl|dummy_data\.zip|cache-[0-9a-f]{16}\w*\.arrow"
    # A tokenizer
    r"|tokenizer\.(json|model|bin)|(tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|vocab\.(json|txt|bpe)|merges\.txt|chat_template\.jinja"
    # Megatron's orders of samples, which are arrays of integers as token ids are
    r"|.*_(doc|sample|shuffle)_idx\.npy|.*-(document|sample|shuffle|dataset|dataset_sample)_index\.npy"
    r"|.*Dataset.*-description\.txt"
    # datatrove's
    r"|.*\.ds\.(index|metadata)",
    re.IGNORECASE,
)


def is_side_file(path: Path) -> bool:
    return bool(_SIDE_FILE.fullmatch(path.name))


def without_strays(files: list[Path]) -> list[Path]:
    """Leave out scripts and pictures, which are no documents beside tables or token files."""
    kinds = {file: _kind(file) for file in files}
    if "tokens" in kinds.values():
        arrays = {file.with_suffix("") for file in files if kinds[file] == "tokens"}
        files = [file for file in files if not _describes_tokens(file, arrays)]
    if set(kinds.values()) <= {"text", None}:
        return files
    return [file for file in files if kinds[file]]


def in_commonest_format(files: list[Path]) -> list[Path]:
    """Keep a dataset's one format. As in `datasets`, it is that of most files, or else Parquet."""
    counts = Counter(map(_kind, files))
    tables = [kind for kind in ("tokens", "parquet", "arrow", "json", "csv") if kind in counts]
    if not tables:
        return files
    chosen = max(tables, key=counts.__getitem__)
    return [file for file in files if _kind(file) in (chosen, "unread")]


def _kind(path: Path) -> str | None:
    """Return the format that the name tells of, or None if data comes in no such format."""
    suffix = suffix_of(path)
    if unread_format(path):
        return "unread"
    if suffix in TOKEN_SUFFIXES:
        return "tokens"
    if suffix in TABLE_FORMATS:
        return TABLE_FORMATS[suffix].replace("jsonl", "json")
    return "text" if suffix in TEXT_SUFFIXES else None


def _describes_tokens(path: Path, arrays: set[Path]) -> bool:
    """Return whether it is a tool's notes, or Dolma's list for one of `arrays` (no suffixes)."""
    is_listing = path.name.endswith(".csv.gz") and path.with_name(path.name[:-7]) in arrays
    return is_listing or path.suffix.lower() in (".json", ".pkl", ".md")
