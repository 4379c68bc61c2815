"""The runs that a checkpoint's weights descend from, by forks, `init_from` and averages."""

import uuid
from contextlib import suppress
from pathlib import Path

from moe_train.checkpoint.manifest import LINEAGE, DamagedCheckpoint
from moe_train.checkpoint.migration import open_manifest
from moe_train.config.run_folder import RunFolder


def first_lineage(init_from: str | None) -> list[str]:
    """Return the lineage of a run that has no checkpoint yet."""
    return sorted(lineage_of(Path(init_from))) if init_from else [uuid.uuid4().hex]


def lineage_of(path: Path) -> set[str]:
    """Return names for the ancestors of a checkpoint or a run."""
    for manifest in RunFolder(path).manifests():
        with suppress(DamagedCheckpoint):
            return set(open_manifest(manifest.parent).state[LINEAGE])
    return {str(path.resolve())}
