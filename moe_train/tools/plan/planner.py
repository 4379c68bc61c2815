"""`moe_train.plan`. It checks the config before it imports torch."""

import math
import os
from typing import TYPE_CHECKING

from moe_train.config.loader import PRESETS, ConfigSource
from moe_train.config.named_layouts import (
    SINGLE,
    WITHOUT_EXPERT_PARALLEL,
    check_count,
    expert_parallel_size,
    layout_name,
)
from moe_train.config.run_folder import RunFolder
from moe_train.config.workload import Workload
from moe_train.errors import UserError
from moe_train.files import is_hub_id, user_path
from moe_train.tools.plan.methods import fine_tuning_methods
from moe_train.training.request import read_request

if TYPE_CHECKING:
    from moe_train.tools.plan.costs import Plan


def plan(
    config: ConfigSource = None,
    *overrides: str,
    ranks: int | None = None,
    deepspeed: str | os.PathLike[str] = "zero2",
    device: str | None = None,
    gpu_memory: float | None = None,
    ranks_per_node: int = 8,
    link: float = 200.0,
    network: float = 12.5,
) -> "Plan":
    """Parameters, FLOPs, memory and the best layout, as `moe-train plan` prints them.

    Args:
        config: as for `train`, or a transformers model: a hub id, or a folder with a config.json.
        ranks: by default 2, or 1 for an odd batch, or what the config's parallelism needs.
        deepspeed: the bundled name or JSON file whose resolved settings the plan gives.
        device: `cpu` or `cuda`. By default this machine's.
        gpu_memory: of each GPU, in GB. It implies `cuda`. By default this machine's.
        link: the GB a second that a rank can send within its node.
        network: the same, to other nodes.
    """
    if _names_a_model(config):
        config, overrides = None, (f"model.pretrained={config}", *overrides)
    request = read_request(config, overrides)
    base = request.layers.config()
    request.check_effects(base)
    if ranks is None:
        ranks = max(2 - base.train.batch_size % 2, base.train.least_ranks)
    check_count("ranks", ranks)
    check_count("ranks per node", ranks_per_node)
    if ranks > ranks_per_node and ranks % ranks_per_node:
        ranks_per_node = max(n for n in range(1, ranks_per_node) if ranks % n == 0)
    if not (0 < link < math.inf and 0 < network < math.inf):
        raise UserError("the link's and the network's speeds must be numbers of GB/s above 0")
    if device not in (None, "cpu", "cuda"):
        raise UserError(f"device must be cpu or cuda, not {device}")
    if gpu_memory is not None and (device == "cpu" or not 0 < gpu_memory < math.inf):
        raise UserError("the GPU's memory must be a number of GB above 0, and the device not cpu")
    parts = base.train.sequence_parallel
    if parts == 1 and base.train.batch_size < ranks and ranks % base.train.batch_size == 0:
        parts = ranks // base.train.batch_size  # the fewest that give every rank work
        overrides += (f"train.sequence_parallel={parts}",)
    shown = layout_name(os.fspath(deepspeed), base.train.expert_parallel, parts)
    names = [SINGLE, *(layout_name(name, 1, parts) for name in WITHOUT_EXPERT_PARALLEL), shown]
    shown_request = request.on_layout(shown, ranks)
    if shown_request.draft.layout.deepspeed is None:
        raise UserError(f"{deepspeed} is not a DeepSpeed file or the name of one")
    from moe_train.tools.plan.costs import work_out
    from moe_train.tools.plan.fit import choose_device
    from moe_train.tools.plan.traffic import Links
    from moe_train.training.plan import plan_model

    model_plan = plan_model(shown_request, fetch_weights=False)
    if (experts := expert_parallel_size(model_plan.config, ranks)) > 1:
        names[-1:-1] = (layout_name(name, experts, parts) for name in ("zero2", "zero3"))

    def workloads(*more: str) -> dict[str, Workload]:
        variant = request.with_overrides(*more)
        from_model = model_plan.model_settings(variant.layers.config())
        return {name: variant.on_layout(name, ranks).workload(from_model) for name in names}

    links = Links(ranks_per_node, link * 1e9, network * 1e9)
    source = [os.fspath(config)] if isinstance(config, str | os.PathLike) else []
    settings = [*source, *overrides] if source or config is None else ["CONFIG", *overrides]
    methods, planned = fine_tuning_methods(model_plan.config), choose_device(device, gpu_memory)
    return work_out(workloads, methods, shown, planned, model_plan, links, settings)


def _names_a_model(source: ConfigSource) -> bool:
    """A hub id is `owner/name`, where that is no path here and no config file's name."""
    if not isinstance(source, str | os.PathLike) or source in PRESETS:
        return False
    if (path := user_path(source)).exists():
        return (path / "config.json").is_file() and not RunFolder(path).is_run()
    return is_hub_id(source) and path.suffix not in (".yaml", ".yml", ".json")
