"""Users' paths, writes that a crash cannot leave half done, and checksums."""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from moe_train.errors import TrainingError, UserError

_SEAL = "sha256"
_FICLONE = 0x40049409  # from linux/fs.h


def user_path(text: str | os.PathLike[str]) -> Path:
    """With `~` expanded. `Path.expanduser` would raise on a name that merely starts with one."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def anchored(name: str) -> str:
    """A path that exists, made absolute. Anything else, such as a hub id, as it is."""
    return os.path.abspath(user_path(name)) if user_path(name).exists() else name  # noqa: PTH100


def is_hub_id(name: object) -> bool:
    """`OWNER/NAME`, unless OWNER is a folder here: a mistyped path should fail as a path."""
    is_shaped = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    return bool(is_shaped) and not Path(str(name)).parent.is_dir()


def check_empty(folder: Path) -> None:
    """Or new."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder; choose another, or remove it")


def link(path: Path, to: Path) -> bool:
    """Make a hard link, and return whether the file system allows one between those two places."""
    try:
        to.hardlink_to(path.resolve())
    except OSError:
        return False
    return True


def clone(file: BinaryIO, to: Path) -> bool:
    """Make a copy that shares the file's blocks, and return whether the file system can."""
    if sys.platform != "linux":
        return False
    with to.open("wb") as copy:
        try:
            fcntl.ioctl(copy, _FICLONE, file.fileno())
        except OSError:
            return False
    return True


def link_or_copy(path: str | Path, to: str | Path) -> bool:
    """Link, clone or else copy a file, and return whether that took no room."""
    if link(Path(path), Path(to)):
        return True
    with Path(path).open("rb") as file:
        if clone(file, Path(to)):
            return True
    shutil.copyfile(path, to)
    return False


def remove_folder(path: Path) -> None:
    """Of a link to a folder, only the link."""
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """A write that fails raises an OSError with a file's name: its own, or else this one.

    Python names the file only if it fails to open. tokenizers and safetensors raise no OSError.
    """
    try:
        yield
    except (UserError, TrainingError):
        raise
    except OSError as error:
        if error.filename or not error.errno:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    except Exception as error:
        if not (from_rust := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        number = int(from_rust[1])
        raise OSError(number, os.strerror(number), str(path)) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A write that fails raises one of our errors, which every rank can be told of."""
    try:
        with naming_file(path):
            yield
    except OSError as error:
        mistaken = error.errno in (errno.ENAMETOOLONG, errno.EACCES, errno.EROFS)
        kind = UserError if mistaken else TrainingError
        raise kind(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def usual_mode(path: Path) -> Iterator[None]:
    """For a library that makes its file private: give it the mode of any new file there."""
    path.touch()
    mode = path.stat().st_mode
    yield
    if path.stat().st_mode != mode:  # a mounted bucket has one mode for all, and refuses chmod
        path.chmod(mode)


@contextmanager
def drafted_file(path: Path) -> Iterator[Path]:
    """Yield a hidden file to write, which then takes the path's place, unless it is deleted."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        yield draft
        if draft.exists():
            flush_to_disk(draft)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with writing(path), drafted_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


def publish_folder(draft: Path, final: Path) -> None:
    """Give a finished folder its real name, once all of it is on the disk."""
    for path in [*draft.rglob("*"), draft]:
        flush_to_disk(path)
    draft.rename(final)
    flush_to_disk(final.parent)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming_file(path):  # NFS may find only now that it is full
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sealed_json(content: dict[str, Any]) -> str:
    """Return a JSON object as text, with the checksum of its keys as one more."""
    return json.dumps(content | {_SEAL: _seal_of(content)}, separators=(",", ":"))


def read_sealed_json(path: Path) -> dict[str, Any]:
    """Read what `sealed_json` wrote, or raise a ValueError. The checksum may have been deleted."""
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ValueError("it holds no JSON object")
    if _SEAL in content and content.pop(_SEAL) != _seal_of(content):
        raise ValueError("it does not match its checksum")
    return content


def _seal_of(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
