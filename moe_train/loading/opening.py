"""Opens any MODEL: a run, a checkpoint, a transformers model or a peft adapter, here or on the hub.

This is where trust is decided. It comes from the caller or the environment and never from what is
opened, and the source keeps it.
"""

import os
from pathlib import Path

from moe_train.checkpoint.catalog import checkpoint_path, is_checkpoint, newest_intact, saved_steps
from moe_train.checkpoint.manifest import DamagedCheckpoint
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.fields import Precision
from moe_train.config.model import ModelConfig
from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.files import anchored, is_hub_id, user_path
from moe_train.loading.files.model_files import ADAPTER_CONFIG, ModelFiles
from moe_train.loading.peft_source import PeftSource
from moe_train.loading.repair import check_and_repair
from moe_train.loading.run_source import RunSource
from moe_train.loading.source import ModelSource
from moe_train.loading.transformers_source import TransformersSource
from moe_train.models.architectures import architecture_of


def open_source(
    model: str | os.PathLike[str],
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    newest_only: bool = False,
) -> ModelSource:
    """Open a model of any kind. A path that exists comes before a hub id.

    Args:
        revision: a hub model's branch, tag or commit.
        newest_only: as for `open_run`.
    """
    path = user_path(model)
    if not is_hub_id(model):
        if not path.is_dir():
            raise UserError(
                f"{path} is not a folder; give a run, one of its checkpoints, a transformers or "
                "peft folder, or a hub id as OWNER/NAME, where OWNER is no folder here"
            )
        if revision:
            raise UserError(f"--revision is for a hub id, and {path} is a folder")
        if not _has_model_files(path):
            return open_run(path, trust_remote_code, newest_only=newest_only)
    source = _open_files(os.fspath(model), revision, trust_remote_code)
    if reason := architecture_of(source.config).not_causal():
        raise UserError(f"{model} is an export, and {reason}; give the run that it came from")
    return source


def open_pretrained(model: ModelConfig, *, fetch_weights: bool = True) -> ModelSource:
    """Open `model.pretrained` at the run's revision, to be held in the run's `model.dtype`.

    Args:
        fetch_weights: false for a plan or a preview, which must not download a hub model.
    """
    name = str(model.pretrained)
    return _open_files(
        name, model.pinned_revision, model.trust_remote_code, model.dtype, fetch_weights
    )


def open_run(
    run: str | os.PathLike[str], trust_remote_code: bool = False, *, newest_only: bool = False
) -> RunSource:
    """Open one checkpoint's folder, or a run folder's newest intact checkpoint.

    Args:
        newest_only: refuse a damaged newest checkpoint, for a result that lasts and so must not
            come from older weights unasked.
    """
    path = user_path(run)
    folder = RunFolder(path)
    steps = saved_steps(folder)
    if newest_only and len(steps) > 1:
        checkpoint = _open_newest(folder, steps)
    else:
        checkpoint = newest_intact(folder, _open_checked) or _open_lone_checkpoint(path)
    source = RunSource(checkpoint, trust_remote_code)
    source.name = os.fspath(run)
    return source


def _open_files(
    name: str,
    revision: str | None,
    trusted: bool,
    dtype: Precision | None = None,
    fetch_weights: bool = True,
) -> ModelSource:
    """Open a transformers model, with the peft adapter that its files have or that names it."""
    files = ModelFiles(anchored(name), revision).pinned()
    base_files = files.of_base_model()
    try:
        base = TransformersSource(*base_files, trusted, dtype=dtype, fetch_weights=fetch_weights)
    except UserError as error:
        if base_files == files:
            raise
        raise UserError(
            f"{name} is an adapter, and its base model cannot be opened: {error}. If that has "
            f"moved, set base_model_name_or_path in {ADAPTER_CONFIG}"
        ) from error
    return PeftSource(files, base) if files.adapter_config() is not None else base


def _has_model_files(folder: Path) -> bool:
    has_config = (folder / "config.json").is_file() or (folder / ADAPTER_CONFIG).is_file()
    return has_config and not saved_steps(RunFolder(folder))


def _open_checked(folder: Path) -> Checkpoint:
    checkpoint = Checkpoint(folder)
    check_and_repair(checkpoint, with_optimizer=False)
    return checkpoint


def _open_newest(run: RunFolder, steps: list[int]) -> Checkpoint:
    try:
        return _open_checked(checkpoint_path(run, steps[-1]))
    except DamagedCheckpoint as damage:
        raise DamagedCheckpoint(
            f"{damage}. Resume the run to train those steps again, or give an older checkpoint, "
            f"such as {checkpoint_path(run, steps[-2])}"
        ) from damage


def _open_lone_checkpoint(path: Path) -> Checkpoint:
    if is_checkpoint(path):
        return _open_checked(path)
    if not path.is_dir():
        raise UserError(f"{path} is not a folder; give a run folder or one of its checkpoints")
    if _has_model_files(path):
        kind = "a transformers model" if (path / "config.json").is_file() else "a peft adapter"
        raise UserError(
            f"{path} is {kind}, not a run; give the run that it came from, or train from it with "
            "model.pretrained"
        )
    raise UserError(f"{path} holds no checkpoint; give a run folder that has saved one")
