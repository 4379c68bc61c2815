"""A model's answers to validation rows, with their rewards, as a file of JSON lines."""

import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from moe_train.errors import UserError
from moe_train.files import write_atomically, writing

logger = logging.getLogger(__name__)


class Answer(NamedTuple):
    """One line of the file."""

    row: str  # its file and line
    prompt: str | list[dict[str, Any]]
    answer: Any  # the row's own, if it has one
    completion: str
    reward: float | None  # None if the reward does not apply, or has failed
    tokens: int
    cut_off: bool  # whether it reached the limit of tokens before it ended
    extras: dict[str, Any]  # what the reward logged with `log_extra`


def check_replaceable(path: Path) -> None:
    """Refuse a path for answers that cannot be written, or that has anything but earlier ones."""
    if path.exists() and not (path.is_file() and _begins_with_answer(path)):
        raise UserError(f"{path} exists and holds no answers; choose another file, or remove it")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"cannot write {path}, since {folder} is no writable folder")


def write_answers(path: Path, answers: Iterable[Answer]) -> None:
    lines = (json.dumps(answer._asdict(), ensure_ascii=False, default=str) for answer in answers)
    text = "".join(f"{line}\n" for line in lines)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    # A file's name may hold bytes that are not UTF-8, and JSON reads their escapes.
    write_atomically(path, text.encode(errors="backslashreplace").decode())


def read_answers(path: Path) -> list[Answer]:
    """Return a file's answers, or warn and return none if it is damaged."""
    try:
        return [Answer(**json.loads(line)) for line in path.read_bytes().splitlines()]
    except (OSError, ValueError, TypeError) as error:
        logger.warning("leaving out the answers in %s: %s", path, error)
        return []


def _begins_with_answer(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            Answer(**json.loads(file.readline()))
        except (ValueError, TypeError):
            return False
    return True
