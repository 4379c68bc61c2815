"""Finds the splits of a dataset's folder, and their files, as the `datasets` library does."""

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from fsspec.utils import glob_translate  # type: ignore[import-untyped]

from moe_train.data.side_files import in_commonest_format, is_side_file, without_strays
from moe_train.errors import UserError, first_line

TRAIN = "train"

Splits = dict[str, list[Path]]


class DatasetFolder(NamedTuple):
    splits: Splits
    unread: list[Path]  # the files that may be data, but that are in no split


def open_folder(
    folder: Path, files: list[Path], subset: str | None, any_file: bool
) -> DatasetFolder:
    """Divide all the files below a folder into splits. With `any_file`, no suffix rules one out."""
    card = _card(folder)
    subsets = _subsets(folder, card)
    if subset not in (None, "default") and not subsets:
        raise UserError(
            f"{folder} has no card that lists subsets, so there is no subset {subset!r}; remove "
            "`subset`, and name a subfolder in `path` to read only that"
        )
    if (folder / "dataset_dict.json").is_file():
        names = _listed_in(folder / "dataset_dict.json", "splits")
        return DatasetFolder({name: _saved_files(folder / name) for name in names}, [])
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return DatasetFolder({TRAIN: _saved_files(folder)}, [])

    candidates = [file for file in files if not is_side_file(file)]
    data = candidates if any_file else without_strays(candidates)
    if subsets:
        splits = _from_card(folder, data, _chosen_subset(folder, subsets, subset))
    else:
        splits = _from_names(folder, data)
    if not any_file and (card or set(splits) != {TRAIN}):
        splits = {name: in_commonest_format(members) for name, members in splits.items()}
    read = {file for members in splits.values() for file in members}
    return DatasetFolder(
        splits, [] if subsets else [file for file in candidates if file not in read]
    )


def held_out_split(names: Collection[str], label: str) -> str:
    """Return the split to validate on: that for validation, or else that for testing."""
    from datasets.data_files import SPLIT_KEYWORDS

    for keywords in (SPLIT_KEYWORDS["validation"], SPLIT_KEYWORDS["test"]):
        for keyword in keywords:
            if keyword in names:
                return str(keyword)
    raise UserError(
        f"{label} has the splits {', '.join(names)}; name the one to validate on, as in "
        f"data.val={{path: {label}, split: {list(names)[-1]}}}"
    )


def _card(folder: Path) -> dict[str, Any]:
    """Return the metadata at the top of its README."""
    from huggingface_hub import metadata_load

    if not (path := folder / "README.md").is_file():
        return {}
    try:
        return metadata_load(path) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise _bad_card(folder, error) from error


def _subsets(folder: Path, card: Mapping[str, Any]) -> Any:
    from datasets.utils.metadata import MetadataConfigs

    try:
        return MetadataConfigs.from_dataset_card_data(card)
    except (ValueError, TypeError, AttributeError) as error:
        raise _bad_card(folder, error) from error


def _chosen_subset(folder: Path, subsets: Any, name: str | None) -> Mapping[str, Any]:
    try:
        name = name or subsets.get_default_config_name()
    except ValueError as error:
        raise _bad_card(folder, error) from error
    if name not in subsets:
        fault = f"has no subset {name!r}" if name else "has no default subset"
        raise UserError(
            f"{folder} {fault}; set the source's `subset` to one of {', '.join(map(str, subsets))}"
        )
    settings: Mapping[str, Any] = subsets[name]
    return settings


def _bad_card(folder: Path, error: Exception) -> UserError:
    return UserError(
        f"{folder / 'README.md'} is no readable dataset card ({first_line(error)}); mend it, or "
        f"name the files with a glob such as {folder}/*.jsonl"
    )


def _from_card(folder: Path, files: list[Path], subset: Mapping[str, Any]) -> Splits:
    from datasets.data_files import sanitize_patterns

    base = folder / str(subset.get("data_dir") or "")
    files = [file for file in files if file.is_relative_to(base)]
    if subset.get("data_files") is None:
        return _from_names(base, files)
    try:
        patterns = sanitize_patterns(subset["data_files"])
        return {name: _matching(base, files, globs) for name, globs in patterns.items()}
    except (ValueError, TypeError) as error:
        raise _bad_card(folder, error) from error


def _from_names(folder: Path, files: list[Path]) -> Splits:
    """Find the splits by name. Where none says `train`, it has the files that are in no other."""
    from datasets import data_files

    if sharded := _sharded(folder, files, data_files.SPLIT_PATTERN_SHARDED):
        return sharded
    splits: Splits = {}
    rest = files
    for patterns in (
        data_files.DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME,
        data_files.DEFAULT_PATTERNS_SPLIT_IN_FILENAME,
    ):
        found = {
            str(name): _matching(folder, rest, globs, re.I) for name, globs in patterns.items()
        }
        for name, members in found.items():
            if members:
                splits.setdefault(name, []).extend(members)
        taken = {file for members in found.values() for file in members}
        rest = [file for file in rest if file not in taken]
        if TRAIN in splits:
            _check_that_names_are_splits(folder, splits, rest)
            return splits
    return {TRAIN: rest} | splits if rest or not splits else splits


def _check_that_names_are_splits(folder: Path, splits: Splits, rest: list[Path]) -> None:
    """Refuse a heap of documents or code, in which `train.py` is a file like any other."""
    named = [file for members in splits.values() for file in members]
    suffixes = {file.suffix for file in named}
    others = [file for file in rest if file.suffix in suffixes]
    if len(others) > len(named):
        raise UserError(
            f"in {folder}, {splits[TRAIN][0].relative_to(folder)} is named as a train split is, "
            f"but most files, such as {others[0].relative_to(folder)}, are in no split; name the "
            f"files to read with a glob, such as {folder}/** for all of them"
        )


def _sharded(folder: Path, files: list[Path], pattern: str) -> Splits:
    """Find the splits that `push_to_hub` writes, which may have any name."""
    splits: Splits = {}
    for file in _matching(folder, files, [pattern.format(split="*")]):
        splits.setdefault(re.split(r"-\d{5}-of-", file.name)[0], []).append(file)
    return splits


def _matching(folder: Path, files: list[Path], globs: Iterable[str], flags: int = 0) -> list[Path]:
    """Filter files by globs. `datasets` would walk the folder for each, and skip linked folders."""
    expressions = (glob_translate(posixpath.normpath(pattern)) for pattern in globs)
    matches = re.compile("|".join(expressions), flags).match
    depth = len(folder.parts)
    return [file for file in files if matches("/".join(file.parts[depth:]))]


def _saved_files(folder: Path) -> list[Path]:
    """Return the files that `save_to_disk` lists. An earlier save may have left others."""
    state = folder / "state.json"
    return [folder / name for name in _listed_in(state, "_data_files", "filename")]


def _listed_in(path: Path, key: str, field: str | None = None) -> list[str]:
    try:
        items = json.loads(path.read_bytes())[key]
        return [str(item[field] if field else item) for item in items]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is missing or damaged ({first_line(error)}); save the dataset again"
        ) from error
