"""Pushes an export to the Hugging Face Hub. The hub is asked before the export is made."""

import json
import logging
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from moe_train.config.tree import flatten
from moe_train.errors import TrainingError, UserError, first_line, first_that_holds
from moe_train.files import write_atomically
from moe_train.tracking.passwords import without_login, without_password
from moe_train.tracking.trackers import program

logger = logging.getLogger(__name__)

# transformers would load an earlier push's weights if they were split in another way.
_EARLIER_WEIGHTS = "model*.safetensors*"
_TOKEN = "a token that may write; run `hf auth login`, or set HF_TOKEN"
_PATH = re.compile(r"/[^/\n]+/[^/]")  # an absolute one, and not a token such as `/think`


class HubRepo:
    """The repository that an export of one format is to go to."""

    def __init__(self, name: str, format: str, public: bool) -> None:
        """Check the name, the login and any repository of that name, and change nothing."""
        try:
            validate_repo_id(name)
        except HFValidationError as error:
            raise UserError(f"--push takes OWNER/NAME, or NAME for your own: {error}") from error
        if not get_token():
            raise UserError(f"--push needs {_TOKEN}")
        self._api = HfApi()
        self._format = format
        self._public = public
        self._name = name
        self._existing: ModelInfo | None = None
        with self._asking():
            if "/" not in name:
                self._name = f"{self._api.whoami()['name']}/{name}"
            with suppress(RepositoryNotFoundError):
                self._existing = self._api.model_info(self._name)
            if self._existing:
                self._api.auth_check(self._name, write=True)
        if self._existing and (obstacle := self._obstacle(self._existing)):
            raise UserError(obstacle)

    def create(self) -> None:
        """Make the repository if it is new, which is the only proof that the token may."""
        if not self._existing:
            with self._asking():
                self._api.create_repo(self._name, private=not self._public)

    def upload(self, folder: Path) -> str:
        """Upload a finished export, and return the repository's address."""
        self._name_in_card(folder)
        stale = _EARLIER_WEIGHTS if self._format == "hf" else None
        command = shlex.join([program("hf"), "upload", self._name, str(folder), "."])
        if stale:
            command += f" --delete {shlex.quote(stale)}"
        if leak := _local_path_in(folder):
            raise UserError(
                f"{folder} is written, but not pushed, since {leak}, a path on this machine. "
                f"Put a hub id in its place, and run: {command}"
            )
        logger.info("uploading %s to %s", folder, self._name)
        try:
            obstacle = self._obstacle(self._api.model_info(self._name))  # hours may have passed
            if not obstacle:
                self._api.upload_folder(
                    repo_id=self._name,
                    folder_path=folder,
                    commit_message="Export with moe-train",
                    delete_patterns=stale,
                )
        except Exception as error:  # httpx, hf_xet and the hub each raise their own kinds
            raise TrainingError(
                f"{folder} is written, but its upload failed: {_reason(error)}. To finish it, "
                f"run: {command}"
            ) from error
        if obstacle:
            raise UserError(f"{folder} is written, but not pushed, since by now {obstacle}")
        return f"{without_login(self._api.endpoint)}/{self._name}"

    def _obstacle(self, repository: ModelInfo) -> str | None:
        """Say why the export must not go to a repository, if it must not."""
        files = {file.rfilename for file in repository.siblings or ()}
        faults = {
            "is public; add --public to publish there": not (repository.private or self._public),
            # Its history may hold what was never meant to be seen.
            "is private, which --public does not change; drop that flag": (
                repository.private and self._public
            ),
            "holds an adapter, which transformers would load with this model; remove that": (
                self._format == "hf" and "adapter_config.json" in files
            ),
            "holds a whole model, which transformers would load with this adapter; remove that": (
                self._format == "adapter" and "config.json" in files
            ),
        }
        fault = first_that_holds(faults)
        return fault and f"{self._name} {fault}, or give --push another name"

    def _name_in_card(self, folder: Path) -> None:
        """Make the card's code load the repository, where it loaded the folder."""
        card = folder / "README.md"
        if card.exists():
            text = card.read_text(encoding="utf-8")
            write_atomically(card, text.replace(f"{folder.name!r})", f"{self._name!r})"))

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # as in `upload`
            raise UserError(
                f"cannot push to {self._name}: {_reason(error)}. That needs the hub, and {_TOKEN}"
            ) from error


def _reason(error: Exception) -> str:
    return without_password(getattr(error, "server_message", None) or first_line(error)).rstrip(".")


def _local_path_in(folder: Path) -> str | None:
    """Say which of an export's config files names a path here, if any does.

    Published models' configs often have paths of their makers', which give nothing away.
    """
    for file in sorted(folder.glob("*config.json")):
        for key, value in flatten(json.loads(file.read_bytes())).items():
            if isinstance(value, str) and _PATH.match(value) and os.path.exists(value):  # noqa: PTH110
                return f"its {file.name} has {key}={value}"
    return None
