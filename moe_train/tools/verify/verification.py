"""`moe_train.verify`. It checks the config before it imports torch."""

from collections.abc import Sequence
from functools import partial

from moe_train.config.batching import plan_batching
from moe_train.config.data import BUILTIN
from moe_train.config.layout import Layout
from moe_train.config.loader import ConfigSource, load_config
from moe_train.config.named_layouts import (
    SINGLE,
    WITH_EXPERT_PARALLEL,
    WITHOUT_EXPERT_PARALLEL,
    check_count,
    expert_parallel_size,
    layout_name,
    named_layout,
    workload_on,
)
from moe_train.config.schema import Config
from moe_train.config.workload import Inherited, Workload, config_for
from moe_train.tools.verify.report import Verification
from moe_train.tools.verify.small_config import shrink


def verify(
    config: ConfigSource = None,
    *overrides: str,
    layouts: Sequence[str] | None = None,
    ranks: int | None = None,
    steps: int = 3,
) -> Verification:
    """Compare a few steps on each layout with one process, as `moe-train verify` does.

    It starts processes, so a script must call it under `if __name__ == "__main__":`.

    Args:
        layouts: names such as `ddp`, `fsdp`, `zero2`, `zero3+ep2+sp2` or a JSON file, or `["all"]`.
        ranks: by default 2, or as many as the config's expert and sequence parallelism need.
    """
    base = load_config(config, *overrides)
    if not base.data.train:
        overrides += (f"data.train={BUILTIN}",)
    ranks = max(2, base.train.least_ranks) if ranks is None else ranks
    check_count("ranks", ranks)
    check_count("steps", steps)

    def plan(name: str, inherited: Inherited | None = None) -> tuple[Config, Layout]:
        """No job yet, since it is the shrunk batch that must divide over the ranks."""
        layout, own = named_layout(name, ranks)
        return config_for(config, (*overrides, own), layout, inherited), layout

    for name in _layout_names(layouts, base, ranks, base.train.sequence_parallel):
        plan(name)  # for its errors, before the slow imports
    from moe_train.tools.verify.comparison import compare_layouts
    from moe_train.training.setup.origin_choice import with_origin

    sized, origin = with_origin(partial(workload_on, SINGLE, config, overrides, 1))
    sized.config.train.expert_parallel, workloads = base.train.expert_parallel, {}
    for name in _layout_names(layouts, sized.config, ranks, base.train.sequence_parallel):
        whole, layout = plan(name, origin.settings(base))
        small, changes = shrink(whole, ranks)
        workloads[name] = Workload(sized.name, small, layout, plan_batching(small, layout.ranks))
    return Verification(ranks, changes, compare_layouts(workloads, origin, steps))


def _layout_names(
    chosen: Sequence[str] | None, config: Config, ranks: int, parts: int
) -> list[str]:
    """Unless they are named, each has the config's own sequence parallelism, `parts`."""
    if chosen and list(chosen) != ["all"]:
        return list(chosen)
    experts = expert_parallel_size(config, ranks)
    plain = WITHOUT_EXPERT_PARALLEL if chosen else ("ddp", "fsdp", "zero2", "zero3")
    spread = WITH_EXPERT_PARALLEL if chosen else ("zero2", "zero3")
    names = [layout_name(base, 1, parts) for base in plain]
    return names + [layout_name(base, experts, parts) for base in spread if experts > 1]
