"""`moe_train.verify`. It checks the config before it imports torch."""

from collections.abc import Sequence
from dataclasses import replace

from moe_train.config.data import BUILTIN
from moe_train.config.loader import ConfigSource
from moe_train.config.named_layouts import (
    SINGLE,
    WITH_EXPERT_PARALLEL,
    WITHOUT_EXPERT_PARALLEL,
    check_count,
    expert_parallel_size,
    layout_name,
)
from moe_train.config.schema import Config
from moe_train.config.workload import Workload
from moe_train.startup import importing
from moe_train.tools.verify.report import Verification
from moe_train.tools.verify.small_config import shrink
from moe_train.training.request import read_request


def verify(
    config: ConfigSource = None,
    *overrides: str,
    layouts: Sequence[str] | None = None,
    ranks: int | None = None,
    steps: int = 3,
) -> Verification:
    """Compare a few steps on each parallelism strategy with one process, like `moe-train verify`.

    It starts processes, so a script must call it under `if __name__ == "__main__":`.

    Args:
        layouts: names such as `ddp`, `fsdp`, `zero2`, `zero3+ep2+sp2` or a JSON file, or `["all"]`.
        ranks: by default 2, or as many as the config's expert and sequence parallelism need.
    """
    request = read_request(config, overrides)
    base = request.layers.config()
    request.check_effects(base)
    if not base.data.train:
        request = request.with_overrides(f"data.train={BUILTIN}")
    if not base.inherits_model:  # a smaller model continues no run
        request = request.with_overrides("run.dir=null")
    ranks = max(2, base.train.least_ranks) if ranks is None else ranks
    check_count("ranks", ranks)
    check_count("steps", steps)
    parts = base.train.sequence_parallel
    for name in _layout_names(layouts, base, ranks, parts):
        request.on_layout(name, ranks).config()  # for its errors, before the slow imports
    with importing():
        from moe_train.tools.verify.comparison import compare_layouts
        from moe_train.training.plan import plan_model

    plan = plan_model(request.on_layout(SINGLE, ranks=1))
    # A pretrained model's number of experts, which limits expert parallelism, is known only now.
    with_model_sizes = plan.workload.copy().config
    with_model_sizes.train.expert_parallel = base.train.expert_parallel
    plans = {}
    for name in _layout_names(layouts, with_model_sizes, ranks, parts):
        on_layout = request.on_layout(name, ranks)
        small, changes = shrink(on_layout.config(plan.model_settings(base)), ranks)
        plans[name] = replace(plan, workload=Workload.of(small, on_layout.layout))
    return Verification(ranks, changes, compare_layouts(plans, steps))


def _layout_names(
    chosen: Sequence[str] | None, config: Config, ranks: int, parts: int
) -> list[str]:
    """Return the chosen names, or else a set with the config's sequence parallelism, `parts`."""
    if chosen and list(chosen) != ["all"]:
        return list(chosen)
    plain = WITHOUT_EXPERT_PARALLEL if chosen else ("ddp", "fsdp", "zero2", "zero3")
    names = [layout_name(engine, 1, parts) for engine in plain]
    experts = expert_parallel_size(config, ranks)
    if experts > 1:
        expert_parallel = WITH_EXPERT_PARALLEL if chosen else ("zero2", "zero3")
        names += [layout_name(engine, experts, parts) for engine in expert_parallel]
    return names
