"""What a new process may take from the settings that a run stored."""

from moe_train.config.tree import Tree, without
from moe_train.trust import trusts_code


def stored_settings(tree: Tree) -> Tree:
    """Return a stored config without its trust, unless the user's environment renews that."""
    settings = without(tree, () if trusts_code() else ("model.trust_remote_code",))
    evaluation = settings.get("eval")
    if isinstance(evaluation, dict) and evaluation.get("tasks"):
        evaluation.setdefault("tasks_chat", False)  # a run from before this key used no template
    return settings
