"""The code that a config names: its classes, and the files of its benchmarks."""

from moe_train.analysis.tasks import is_task_file
from moe_train.config.schema import Config
from moe_train.config.seams import (
    BALANCE_LOSSES,
    CALLBACKS,
    EXPERTS,
    OBJECTIVES,
    OPTIMIZERS,
    ROUTERS,
)
from moe_train.files import user_path
from moe_train.trust import require_trust


def load_named_code(config: Config) -> None:
    """Import every class for its errors. Code that lies in a stored folder needs trust."""
    trusted = config.model.trust_remote_code
    for pool in config.model.moe.pools():
        ROUTERS.load(pool.router, trusted)
    EXPERTS.load(config.model.moe.expert, trusted)
    OBJECTIVES.load(config.objective.name, trusted)
    OPTIMIZERS.load(config.optim.name, trusted)
    for loss in config.balance.extra.values():
        BALANCE_LOSSES.load(loss.name, trusted)
    for callback in config.train.callbacks:
        CALLBACKS.load(callback.name, trusted)
    for task in filter(is_task_file, config.eval.tasks):  # lm-eval runs functions that it names
        require_trust(user_path(task), trusted)
