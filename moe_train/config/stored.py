"""What a new process may take from the settings that a run stored."""

from moe_train.config.tree import Tree, without

NOT_INHERITED = ("model.trust_remote_code",)


def stored_settings(tree: Tree) -> Tree:
    """Return a stored config without its trust, which only whoever opens it can give."""
    return without(tree, NOT_INHERITED)
