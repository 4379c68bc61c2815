"""Gives a run its own `original` folder, while it loads its model and takes its first steps."""

import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor, nn

from moe_train.checkpoint.file_copies import FileCopies
from moe_train.checkpoint.original import KeptOriginal, is_original
from moe_train.checkpoint.shared_files import blob_checksum
from moe_train.config.run_folder import RunFolder
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.files import publish_folder, remove_folder, writing
from moe_train.loading.original import (
    begin_whole_original,
    finish_whole_original,
    weight_files_of,
)
from moe_train.loading.source import ModelSource, SourceView
from moe_train.loading.transformers_source import TransformersSource
from moe_train.models.held_weights import encodings
from moe_train.models.initial_weights import plain_name
from moe_train_kernels.matrices import Scattered

logger = logging.getLogger(__name__)

QUICK_BYTES = 2**28  # are copied in a moment, so a run waits for them
_LEAST_SHARE = 0.5  # of a model's files that a run must have a use for, to keep all of them
_POLL_SECONDS = 1.0


class OriginalKeeper:
    """Every rank has one and makes the same calls of it. The first rank does the writing.

    Attributes:
        unchanged: the frozen weights that checkpoints take from the pretrained model's files.
        weights: what to fill the model from.
    """

    def __init__(
        self, run: RunFolder, model: nn.Module, weights: ModelSource, ranks: Ranks
    ) -> None:
        """Decide what the run keeps. `model` is still empty."""
        self._run = run
        self._ranks = ranks
        self._base, self.unchanged = _files_to_keep(model, weights)
        self.weights = _SafelyMapped(weights, self.unchanged)
        self._copies: FileCopies | None = None
        self.kept: KeptOriginal | None = None  # on the first rank, once it is in place
        self.is_in_place = False

    def prepare(self, held: ExitStack) -> int:
        """Do what is quick, in a draft that goes when `held` closes. Return the bytes to copy."""
        return self._ranks.on_first(lambda: self._prepare(held))

    def _prepare(self, held: ExitStack) -> int:
        folder = self._run.original
        draft = self._run.original_draft
        files = self.weights.files
        if files and Path(files.name).resolve() == folder.resolve():
            raise _in_the_way(folder)
        held.callback(remove_folder, draft)
        with writing(folder):
            remove_folder(draft)
            if is_original(folder) and not self._run.checkpoint_folders():
                _remove_at_once(folder)  # an earlier attempt's, whose room is needed
            if self._base:
                begin_whole_original(draft, self._base)
                self._copies = FileCopies(weight_files_of(self._base), draft, held)
            else:
                self.weights.keep_original(draft)
        if draft.exists() and folder.exists() and not is_original(folder):
            raise _in_the_way(folder)
        return self._copies.bytes_to_write if self._copies else 0

    def start_copying(self) -> None:
        if self._copies is None:
            return
        if self._copies.bytes_to_write > QUICK_BYTES:
            assert self._base is not None
            logger.info(
                "copying %.1f GB from %s in the background, since it cannot be linked or cloned",
                *(self._copies.bytes_to_write / 1e9, self._base.name),
            )
        self._copies.start()

    def put_in_place(self, seconds: float = 0) -> bool:
        """Give the draft its real name, if it is whole within that time, and say whether it is."""
        if not self.is_in_place:
            self.is_in_place = self._ranks.on_first(lambda: self._publish(seconds))
        return self.is_in_place

    def wait(self, beat: Callable[[], None]) -> None:
        """Wait for the folder. `beat` tells a watchdog meanwhile that the run is alive."""
        if not self.put_in_place(_POLL_SECONDS):
            logger.info("the checkpoint waits for the run's copy of its pretrained model")
        while not self.put_in_place(_POLL_SECONDS):
            beat()

    def _publish(self, seconds: float) -> bool:
        copies = self._copies
        if copies and not copies.has_ended(seconds if copies.bytes_to_read > QUICK_BYTES else None):
            return False
        folder = self._run.original
        draft = self._run.original_draft
        with writing(folder):
            if copies and self._base:
                finish_whole_original(draft, self._base, copies.entries())
            if is_original(folder):
                _remove_at_once(folder)
            if draft.exists():
                publish_folder(draft, folder)
                self.kept = KeptOriginal(self._run)
        return True

    def move_mappings(self) -> None:
        """Map the run's own files in place of a user's, or of a checkpoint's that may be pruned."""
        for file in self._base.weights.files if self._base else ():
            if not blob_checksum(file.path):
                file.move_to(self._run.original / file.path.name)


class _SafelyMapped(SourceView):
    """A run's starting weights, which are mapped only where the run can rely on that.

    It copies a user's files only if it keeps them whole. And it saves any other weight from the
    tensor that the model has, which a scattered one lacks.
    """

    def __init__(self, base: ModelSource, unchanged: Collection[str]) -> None:
        super().__init__(base)
        self._unchanged = unchanged
        files = weight_files_of(self.files) if self.files else []
        self._may_be_overwritten = any(file.sha256 is None for file in files)

    def leaves_alone(self, name: str) -> bool:
        return True

    def mapped(self, name: str) -> Tensor | Scattered | None:
        if name in self._unchanged:
            return self.base.mapped(name)
        view = None if self._may_be_overwritten else self.base.mapped(name)
        return view if isinstance(view, Tensor) else None


def _in_the_way(folder: Path) -> UserError:
    return UserError(f"the run needs {folder} for itself; move it, or choose another run.dir")


def _remove_at_once(folder: Path) -> None:
    """Delete a folder so that a kill leaves no part of it under its name."""
    aside = folder.with_name(f".{folder.name}.old.partial")
    remove_folder(aside)
    remove_folder(folder.rename(aside))


def _files_to_keep(
    model: nn.Module, weights: ModelSource
) -> tuple[TransformersSource | None, frozenset[str]]:
    """Return the pretrained model whose files the run keeps whole, and the weights that they give.

    A run that trains or quantises most of its weights keeps none, and saves the frozen rest itself.
    """
    held = encodings(model)
    origins = {
        plain_name(name): origin
        for name, weight in model.named_parameters()
        if not weight.requires_grad
        and (origin := weights.origin_of(plain_name(name)))
        and held.get(name) == origin.encoding(plain_name(name))
    }
    if not origins:
        return None, frozenset()
    [base] = set(origins.values())
    keys = {key for name in origins for key in base.conversions.keys_of(name)}
    keys.update(base.conversions.unused)
    sizes = {key: header.nbytes for key, header in base.weights.stored.items()}
    if sum(sizes[key] for key in keys) < _LEAST_SHARE * sum(sizes.values()):
        return None, frozenset()
    return base, frozenset(origins)
