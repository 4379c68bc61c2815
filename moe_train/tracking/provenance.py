"""What code a run ran."""

import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from moe_train.trust import stored_folder_around

_PACKAGES = (
    "moe-train",
    "torch",
    "deepspeed",
    "transformers",
    "accelerate",
    "tokenizers",
    "mlflow",
)


def provenance() -> dict[str, str]:
    """Return the libraries' versions, and any git commits of the working folder and of ours."""
    facts = {"version.python": platform.python_version()}
    for name in _PACKAGES:
        try:
            facts[f"version.{name}"] = metadata.version(name)
        except metadata.PackageNotFoundError:
            facts[f"version.{name}"] = "not installed"
    checkout = Path(__file__).parents[2]
    # git runs the programs that a repository's settings name, and a stored folder may have some.
    folders = {} if stored_folder_around(Path.cwd()) else {"git.commit": Path.cwd()}
    if (checkout / ".git").exists():
        folders["git.moe_train_commit"] = checkout
    return facts | {key: commit for key, path in folders.items() if (commit := _commit(path))}


def _commit(folder: Path) -> str:
    """Return the commit, with `-dirty` if tracked files differ, or "" outside a repository."""
    if not shutil.which("git"):
        return ""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.strip()
