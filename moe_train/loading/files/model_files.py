"""Finds the files of a transformers model or a peft adapter, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any, NamedTuple, Self

from transformers.utils import cached_file, extract_commit_hash

from moe_train.errors import UserError, first_line

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_PREFIX = "base_model.model."  # of each key in those weights
_VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"


class ModelFiles(NamedTuple):
    name: str  # a folder or a hub id
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def commit(self) -> str | None:
        """Return the commit that the revision is now, or offline was last. A folder has none."""
        if self.is_folder:
            return None
        path = self.find(ADAPTER_CONFIG) or self.find("config.json")
        commit: str | None = extract_commit_hash(str(path), None)
        return commit

    def pinned(self) -> Self:
        """Return the files of the commit that the revision is now."""
        return self._replace(revision=None if self.is_folder else self.commit() or self.revision)

    def find(self, file: str) -> Path | None:
        """Return a file's path, after downloading it if need be, or None if there is none."""
        if self.is_folder:
            path = Path(self.name, file)
            return path if path.is_file() else None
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

    def adapter_config(self) -> dict[str, Any] | None:
        """Return the settings of the peft adapter among the files, if there is one."""
        path = self.find(ADAPTER_CONFIG)
        return read_json(path) if path else None

    def of_base_model(self) -> "ModelFiles":
        """Return the files that have the weights. Those of an adapter may only name them."""
        adapter = self.adapter_config()
        if adapter is None or (self.is_folder and self.find("config.json")):
            return self
        base = adapter.get("base_model_name_or_path")
        if not (base and isinstance(base, str)):
            raise UserError(
                f"{self.name} is an adapter that names no base model; set base_model_name_or_path "
                f"in its {ADAPTER_CONFIG}"
            )
        return ModelFiles(base, adapter.get("revision"))

    def has_vocabulary(self) -> bool:
        return any(map(self.find, _VOCABULARY_FILES))

    def generation(self) -> dict[str, Any]:
        """Return the settings of the generation config, if there is one."""
        path = self.find("generation_config.json")
        return read_json(path) if path else {}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object")
    return content
