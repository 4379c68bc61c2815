"""A model on disk, be it a run's checkpoint, a transformers folder or a hub id."""

import copy
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.checkpoint.catalog import open_trained, saved_steps
from moe_train.checkpoint.manifest import DamagedCheckpoint, Manifest, read_manifest
from moe_train.config.fields import Precision
from moe_train.config.run_folder import RunFolder
from moe_train.data.cache import digest
from moe_train.data.tokenizer import keep_own_start, read_tokenizer
from moe_train.errors import UserError
from moe_train.files import is_hub_id, user_path
from moe_train.loading.transformers_source import Pretrained
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import empty_model
from moe_train.records import LazyTensor
from moe_train.trust import trusts_code

logger = logging.getLogger(__name__)


class SavedModel(ABC):
    name: str

    @abstractmethod
    def skeleton(self) -> PreTrainedModel:
        """A new one without memory, in evaluation mode."""

    @abstractmethod
    def read(self, name: str) -> Tensor | LazyTensor:
        """With any adapter merged."""

    @abstractmethod
    def tokenizer(self) -> PreTrainedTokenizerBase: ...

    @abstractmethod
    def identity(self) -> str:
        """It changes whenever the weights might."""

    def dtype(self) -> Precision:
        """The narrowest that holds its matrices exactly."""
        return "fp32"


class SavedRun(SavedModel):
    def __init__(self, run: str | os.PathLike[str], trusted: bool = False) -> None:
        self.checkpoint, self.name, self._trusted = open_trained(run), os.fspath(run), trusted

    def skeleton(self) -> PreTrainedModel:
        return self.checkpoint.skeleton(self._trusted)

    def read(self, name: str) -> Tensor:
        return self._reader(name)

    @cached_property
    def _reader(self) -> Callable[[str], Tensor]:
        return self.checkpoint.reader(self._trusted)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.checkpoint.tokenizer(self._trusted)

    def identity(self) -> str:
        return _identity(self.checkpoint.manifest)

    def without_adapters(self) -> "SavedRun":
        plain = copy.copy(self)
        plain._reader = self.checkpoint.unmerged
        return plain

    def as_it_was(self, identity: str | None) -> "SavedRun":
        """A run may have gone on since. This is its checkpoint of that identity, if it has one."""
        if identity in (None, self.identity()):
            return self
        for folder in self.checkpoint.folder.parent.glob("step-*"):
            try:
                if _identity(read_manifest(folder)) == identity:
                    return SavedRun(folder, self._trusted)
            except DamagedCheckpoint as damage:
                logger.warning("%s; trying another", damage)
        return self


def _identity(manifest: Manifest) -> str:
    files = manifest.files
    return digest(sorted(files[name].sha256 for name in files if "optimizer" not in name))


class SavedFiles(SavedModel):
    def __init__(self, name: str, revision: str | None = None, trusted: bool = False) -> None:
        self.files = Pretrained(name, revision, trusted or trusts_code())
        if reason := architecture_of(self.files.config).not_causal():
            raise UserError(f"{name} is an export, and {reason}; give the run that it came from")
        self.name = self.files.name

    def skeleton(self) -> PreTrainedModel:
        self.files.check()
        model = empty_model(copy.deepcopy(self.files.config), trusted=self.files.trusted)
        model.generation_config.update(**self.files.generation())
        return model.eval()

    def read(self, name: str) -> Tensor | LazyTensor:
        return self.files.lazy(name)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = read_tokenizer(self.files.name, self.files.trusted, self.files.revision)
        keep_own_start(tokenizer)
        return tokenizer

    def identity(self) -> str:
        return self.files.frozen().sha256

    def dtype(self) -> Precision:
        return self.files.dtype()


def open_saved(
    model: str | os.PathLike[str], revision: str | None = None, trusted: bool = False
) -> SavedRun | SavedFiles:
    """A path that exists comes before a hub id."""
    path = user_path(model)
    if is_hub_id(model):
        return SavedFiles(str(model), revision, trusted)
    if not path.is_dir():
        raise UserError(
            f"{path} is not a folder; give a run, one of its checkpoints, a transformers folder, "
            "or a hub id as OWNER/NAME, where OWNER is no folder here"
        )
    if revision:
        raise UserError(f"--revision is for a hub id, and {path} is a folder")
    if not saved_steps(RunFolder(path)):
        if (path / "config.json").is_file():
            return SavedFiles(str(path), None, trusted)
        if (path / "adapter_config.json").is_file():
            raise UserError(f"{path} holds only an adapter; give its run, or a merged export")
    return SavedRun(path, trusted)
