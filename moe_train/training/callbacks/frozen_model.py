"""Keeps a resumed run from comparing its model with another frozen one than before."""

from typing import Any

from moe_train.errors import UserError
from moe_train.training.callbacks.callback import Callback

FROZEN_MODEL = "frozen model"  # its name among a checkpoint's callbacks


class SameFrozenModel(Callback):
    def __init__(self, identity: str | None) -> None:
        self._identity = identity

    def state(self) -> dict[str, Any]:
        return {"identity": self._identity}

    def restore(self, state: dict[str, Any]) -> None:
        if self._identity and state.get("identity") not in (None, self._identity):
            raise UserError(
                "the teacher, or DPO's reference, has other weights than when this run began; "
                "restore them, or start a new run from this one with run.init_from"
            )
