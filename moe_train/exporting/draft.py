"""A written model's folder gets its files only once they have all been written and checked."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from moe_train.errors import UserError
from moe_train.files import check_empty, flush_to_disk, remove_folder
from moe_train.progress import progress

logger = logging.getLogger(__name__)

_PREFIX = ".export-"
# Nothing loads a folder that lacks its file of these names.
_MOVED_LAST = ("config.json", "adapter_config.json", "model.onnx", "manifest.json")


def prepare_output(out: Path) -> None:
    """Remove what a killed command left of a draft of this folder, which must then be empty."""
    for scratch in [*out.glob(f"{_PREFIX}*"), *out.parent.glob(f"{_PREFIX}*")]:
        draft = scratch / out.name
        if draft.is_dir():
            _remove_abandoned(draft, out)
    check_empty(out)


def _remove_abandoned(draft: Path, out: Path) -> None:
    """Delete a draft that no process holds, with any of its files that have moved to `out`."""
    try:
        with _lock(draft):
            logger.info("removing %s, which an interrupted command left", draft.parent)
            if _moves(draft).exists() and any(draft.iterdir()):  # it died amid its moves
                listed = _moves(draft).read_text(encoding="utf-8").splitlines()
                for path in out.glob("*"):
                    if path.name in listed and not (draft / path.name).exists():
                        path.rename(draft / path.name)
    except Timeout:
        raise UserError(f"another command is writing {out}; wait, or choose another") from None
    remove_folder(draft.parent)


def _lock(draft: Path) -> FileLock:
    """Return the lock of a draft, which the system releases when its process dies."""
    return FileLock(draft.with_name(f"{draft.name}.lock"), timeout=0)


def _moves(draft: Path) -> Path:
    """Return the file that lists a draft's files. It is written before the first of them moves."""
    return draft.with_name(f"{draft.name}.moves")


@contextmanager
def drafted(out: Path) -> Iterator[Path]:
    """Yield an empty folder of the same name, in a scratch folder on the same disk."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        # Inside a folder that exists already, since that may be a mount point.
        place = out if out.exists() else out.parent
        with (
            tempfile.TemporaryDirectory(dir=place, prefix=_PREFIX) as scratch,
            _lock(draft := Path(scratch, out.name)),
        ):
            draft.mkdir()
            yield draft
            _publish(draft, out)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot write {out}: {error}. Nothing was kept; make room, or choose another folder"
        ) from error


@progress("flushing the files to the disk")
def _publish(draft: Path, out: Path) -> None:
    names = sorted((path.name for path in draft.iterdir()), key=_MOVED_LAST.__contains__)
    _moves(draft).write_text("\n".join(names), encoding="utf-8")
    usual_mode = _moves(draft).stat().st_mode
    for path in draft.rglob("*"):
        # safetensors, for one, makes its files private. A mounted bucket refuses chmod.
        if path.is_file() and path.stat().st_mode != usual_mode:
            path.chmod(usual_mode)
        flush_to_disk(path)  # which may be the first to find the disk full
    out.mkdir(exist_ok=True)
    for name in names:
        (draft / name).rename(out / name)
