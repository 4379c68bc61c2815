"""The pretrained model in a checkpoint's `original` folder, read as it was at the run's start."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from moe_train.checkpoint.manifest import FileEntry
from moe_train.loading.transformers_source import TransformersSource
from moe_train.models.builder import config_from
from moe_train.models.hf.wrappers import is_text_only


class KeptModel(TransformersSource):
    """Its files have been checked. It has neither a tokenizer nor any code of the model's."""

    def __init__(
        self,
        folder: Path,
        entries: Mapping[str, FileEntry],
        run_config: PreTrainedConfig,
        has_own_code: bool,
    ) -> None:
        """Open the folder. With `has_own_code`, the run's config is of a class that is trusted."""
        self._entries = entries
        self._run_config = run_config
        self._has_own_code = has_own_code
        super().__init__(str(folder), wrapped=is_text_only(run_config))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (Path(self.name), self._entries, self._run_config, self._has_own_code)

    def _read_config(self, path: Path) -> PreTrainedConfig:
        self.trusted = self._has_own_code  # whatever else the environment would allow
        if not self._has_own_code:
            return super()._read_config(path)
        with_code = {"_name_or_path": self._run_config.name_or_path}
        return config_from(type(self._run_config), self._config_json | with_code)

    def fixed_checksum(self, path: Path) -> str | None:
        entry = self._entries.get(path.name)
        return entry.sha256 if entry else None
