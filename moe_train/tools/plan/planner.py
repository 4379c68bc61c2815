"""`moe_train.plan`. It checks the config before it imports torch."""

import math
import os
from typing import TYPE_CHECKING

from moe_train.config.loader import PRESETS, ConfigSource
from moe_train.config.named_layouts import (
    check_count,
    layout_name,
)
from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.files import is_hub_id, user_path
from moe_train.training.request import read_request

if TYPE_CHECKING:
    from moe_train.tools.plan.costs import Costs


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
) -> "Costs":
    """Estimate parameters, FLOPs, memory and the best parallelism, as `moe-train plan` does.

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
        overrides = (f"model.pretrained={config}", *overrides)
        config = None
    request = read_request(config, overrides)
    base = request.layers.config()
    request.check_effects(base)
    if ranks is None:
        ranks = max(1 if base.train.batch_size % 2 else 2, base.train.least_ranks)
    check_count("ranks", ranks)
    check_count("ranks per node", ranks_per_node)
    _check_hardware(device, gpu_memory, link, network)
    if ranks > ranks_per_node:  # the nodes must be alike
        ranks_per_node = max(size for size in range(1, ranks_per_node + 1) if ranks % size == 0)

    parts = base.train.sequence_parallel
    if parts == 1 and base.train.batch_size < ranks and ranks % base.train.batch_size == 0:
        parts = ranks // base.train.batch_size  # the fewest that give every rank work
        overrides += (f"train.sequence_parallel={parts}",)
    deepspeed_layout = layout_name(os.fspath(deepspeed), base.train.expert_parallel, parts)
    if request.on_layout(deepspeed_layout, ranks).draft.layout.deepspeed is None:
        raise UserError(f"{deepspeed} is not a DeepSpeed file or the name of one")

    from moe_train.memory.device import choose_device
    from moe_train.tools.plan.costs import CostEstimator
    from moe_train.training.search.traffic import Links

    estimator = CostEstimator(request, ranks, deepspeed_layout, choose_device(device, gpu_memory))
    links = Links(ranks_per_node, link * 1e9, network * 1e9)
    return estimator.estimate(links, arguments=[*_as_arguments(config), *overrides])


def _check_hardware(
    device: str | None, gpu_memory: float | None, link: float, network: float
) -> None:
    if not (0 < link < math.inf and 0 < network < math.inf):
        raise UserError("the link's and the network's speeds must be numbers of GB/s above 0")
    if device not in (None, "cpu", "cuda"):
        raise UserError(f"device must be cpu or cuda, not {device}")
    if gpu_memory is not None and (device == "cpu" or not 0 < gpu_memory < math.inf):
        raise UserError("the GPU's memory must be a number of GB above 0, and the device not cpu")


def _names_a_model(source: ConfigSource) -> bool:
    """Return whether the argument is a transformers folder or a hub id, and not a config."""
    if not isinstance(source, str | os.PathLike) or source in PRESETS:
        return False
    path = user_path(source)
    if path.exists():
        return (path / "config.json").is_file() and not RunFolder(path).is_run()
    return is_hub_id(source) and path.suffix not in (".yaml", ".yml", ".json")


def _as_arguments(source: ConfigSource) -> list[str]:
    """Return how a command line names the config. An object has only a placeholder."""
    if source is None:
        return []
    return [os.fspath(source) if isinstance(source, str | os.PathLike) else "CONFIG"]
