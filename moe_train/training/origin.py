"""The model and tokenizer of a run that starts from another run's checkpoint."""

from pathlib import Path
from typing import Any

from moe_train.checkpoint.catalog import open_trained, saved_steps
from moe_train.checkpoint.reading import Checkpoint
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import RunConfig
from moe_train.config.tree import flatten

_INHERITED = ("model.", "data.tokenizer", "data.vocab_size")
_OWN = ("model.attention", "model.dropout")


def open_origin(run: RunConfig) -> Checkpoint:
    """Once the run has a checkpoint, that stands in for `run.init_from`, which may be gone."""
    assert run.init_from is not None
    started = run.dir and saved_steps(RunFolder(Path(run.dir).expanduser()))
    return open_trained(run.dir if run.dir and started else run.init_from)


def inherited_settings(origin: Checkpoint) -> dict[str, tuple[Any, str]]:
    settings = flatten(origin.config().model_dump(mode="json"))
    return {
        key: (value, f"the checkpoint {origin.folder}")
        for key, value in settings.items()
        if key.startswith(_INHERITED) and key not in _OWN
    }
