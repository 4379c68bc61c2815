"""The files of a transformers model, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils import cached_file, extract_commit_hash

from moe_train.errors import UserError, first_line


class ModelFiles(NamedTuple):
    name: str
    revision: str | None = None

    def commit(self) -> str | None:
        """The one that the revision is now, or offline was last. None for a folder."""
        if Path(self.name).is_dir() or (path := self.find("config.json")) is None:
            return None
        commit: str | None = extract_commit_hash(str(path), None)
        return commit

    def find(self, file: str) -> Path | None:
        """Downloads it, if it must."""
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, file)).is_file() else None
        try:
            found = cached_file(
                self.name,
                file,
                revision=self.revision,
                _raise_exceptions_for_missing_entries=file == "config.json",
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"{self.name} is no folder here, and the hub did not give its "
                f"{file}: {first_line(error)} If it is gated, accept its terms and run: "
                "hf auth login"
            ) from error
        return Path(found) if found else None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object")
    return content
