"""The runs that a checkpoint's weights descend from, by forks, `init_from` and averages."""

import uuid
from contextlib import suppress
from pathlib import Path

from moe_train.checkpoint.catalog import checkpoint_path, saved_steps
from moe_train.checkpoint.manifest import DamagedCheckpoint, Manifest, read_manifest
from moe_train.config.run_folder import RunFolder

LINEAGE = "lineage"  # its key in a checkpoint's state


def first_lineage(init_from: str | None) -> list[str]:
    """Return the lineage of a run that has no checkpoint yet."""
    return sorted(lineage_of(Path(init_from))) if init_from else [uuid.uuid4().hex]


def lineage_of(path: Path) -> set[str]:
    """Return names for the ancestors of a checkpoint or a run. Related ones have one in common.

    Where a checkpoint has recorded none, they are the run folders that its settings lead to.
    """
    names: set[str] = set()
    pending, seen = [path.resolve()], set()
    while pending:
        if (place := pending.pop()) in seen:
            continue
        seen.add(place)
        manifest = _newest_manifest(place)
        if manifest and LINEAGE in manifest.state:
            names.update(manifest.state[LINEAGE])
            continue
        names.add(str(place.parents[1] if place.parent.name == "checkpoints" else place))
        if manifest:
            run = manifest.config["run"]
            parents = (
                run.get("init_from"),
                run.get("fork_from"),
                *manifest.state.get("averaged", ()),
            )
            pending += [Path(parent).resolve() for parent in parents if parent]
            if run.get("dir"):  # where it trained, which it may have left since
                names.add(str(Path(run["dir"]).resolve()))
    return names


def _newest_manifest(place: Path) -> Manifest | None:
    """Return None if the run or checkpoint has gone, or has nothing readable."""
    run = RunFolder(place)
    folders = [checkpoint_path(run, step) for step in reversed(saved_steps(run))]
    for folder in folders or [place]:
        with suppress(DamagedCheckpoint):
            return read_manifest(folder)
    return None
