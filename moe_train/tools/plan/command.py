"""The command that trains with a setting. It needs nothing but the installed package."""

import shlex
from collections.abc import Sequence

from moe_train.config.named_layouts import engine_flags, parse_layout
from moe_train.training.search.settings import Setting


def command_for(setting: Setting, arguments: Sequence[str], ranks: int, nodes: int) -> str:
    """Return the command with the user's `arguments`, but for any that the setting replaces."""
    words = (word for change in setting.changes for word in change.arguments)
    flags = engine_flags(parse_layout(setting.layout)[0])
    overrides = [word for word in words if word not in flags]
    changed = set(map(_key_of, overrides))
    kept = [argument for argument in arguments if _key_of(argument) not in changed]
    return f"{_launcher(ranks, nodes)} train {shlex.join([*kept, *overrides, *flags])}".rstrip()


def _launcher(ranks: int, nodes: int) -> str:
    if ranks == 1:
        return "moe-train"
    if nodes == 1:
        return f"torchrun --nproc-per-node {ranks} -m moe_train"
    return (
        f'torchrun --nnodes {nodes} --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" '
        f"--nproc-per-node {ranks // nodes} -m moe_train"
    )


def _key_of(override: str) -> str:
    return override.partition("=")[0]
