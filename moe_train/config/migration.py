"""Brings the settings that an earlier release stored up to date. It runs on every stored config."""

import copy

from moe_train.config.tree import Tree


def migrated_settings(stored: Tree) -> Tree:
    """Return stored settings with a value for each newer key whose default would change the run."""
    settings = copy.deepcopy(stored)
    evaluation = settings.get("eval")
    if isinstance(evaluation, dict) and evaluation.get("tasks"):
        evaluation.setdefault("tasks_chat", False)  # tasks were asked without a chat template
    return settings
