"""A written model's folder gets its files only once they have all been written and checked."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from moe_train.errors import UserError
from moe_train.files import flush_to_disk


@contextmanager
def drafted(out: Path) -> Iterator[Path]:
    """An empty folder of the same name, alone in a scratch folder on the same disk."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        # Inside a folder that exists already, since that may be a mount point.
        place = out if out.exists() else out.parent
        with tempfile.TemporaryDirectory(dir=place, prefix=".export-") as scratch:
            (draft := Path(scratch, out.name)).mkdir()
            yield draft
            (sample := Path(scratch, f"{out.name}.mode")).touch()
            mode = sample.stat().st_mode
            for path in draft.rglob("*"):
                # safetensors, for one, makes its files private. A mounted bucket refuses chmod.
                if path.is_file() and path.stat().st_mode != mode:
                    path.chmod(mode)
                flush_to_disk(path)  # which may be the first to find the disk full
            out.mkdir(exist_ok=True)
            # Last the file without which nothing loads the folder.
            last = ("config.json", "adapter_config.json", "model.onnx", "manifest.json")
            for path in sorted(draft.iterdir(), key=lambda path: path.name in last):
                path.rename(out / path.name)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot write {out}: {error}. Nothing was kept; make room, or choose another folder"
        ) from error
