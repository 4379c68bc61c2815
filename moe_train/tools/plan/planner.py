"""`moe_train.plan`. It checks the config before it imports torch."""

import math
import os
from typing import TYPE_CHECKING

from moe_train.config.loader import PRESETS, ConfigSource
from moe_train.config.named_layouts import (
    LINK_SPEED,
    NETWORK_SPEED,
    check_count,
    layout_name,
)
from moe_train.config.run_folder import RunFolder
from moe_train.config.training import TrainConfig
from moe_train.errors import UserError
from moe_train.files import is_hub_id, user_path
from moe_train.startup import importing
from moe_train.training.request import Request, read_request

if TYPE_CHECKING:
    from moe_train.tools.plan.costs import Costs

DATA_PLACEHOLDER = "YOUR_DATA"  # in the command, if the config names none


def plan(
    config: ConfigSource = None,
    *overrides: str,
    ranks: int | None = None,
    deepspeed: str | os.PathLike[str] | None = None,
    device: str | None = None,
    gpu_memory: float | None = None,
    host_memory: float | None = None,
    ranks_per_node: int = 8,
    link: float = LINK_SPEED,
    network: float = NETWORK_SPEED,
) -> "Costs":
    """Find a setting that fits, and estimate the config's costs, as `moe-train plan` does.

    Args:
        config: as for `train`, or a transformers model: a hub id, or a folder with a config.json.
        ranks: by default this machine's GPUs, or 1, or what the config's parallelism needs.
        deepspeed: a bundled name or a JSON file to keep if it fits. The plan gives its resolved
            settings, or else those of `zero2`.
        device: `cpu` or `cuda`. By default this machine's.
        gpu_memory: of each GPU, in GB. It implies `cuda`. By default this machine's.
        host_memory: of each node, in GB. By default this machine's, or with `gpu_memory` enough.
        link: the GB a second that a rank can send within its node.
        network: the same, to other nodes.
    """
    if _names_a_model(config):
        overrides = (f"model.pretrained={config}", *overrides)
        config = None
    request = read_request(config, overrides)
    base = request.layers.config()
    request.check_effects(base)
    check_count("ranks per node", ranks_per_node)
    _check_hardware(device, gpu_memory, host_memory, link, network)
    if ranks is None:
        ranks = base.train.least_ranks
        if deepspeed is None:  # for its errors, since counting the GPUs imports torch
            _deepspeed_layout(request, base.train, deepspeed, ranks)
        if gpu_memory is None and device != "cpu":
            ranks = math.lcm(ranks, math.gcd(_count_gpus(), base.train.batch_size))
    check_count("ranks", ranks)
    # The nodes must be alike.
    ranks_per_node = max(size for size in range(1, ranks_per_node + 1) if ranks % size == 0)
    deepspeed_layout = _deepspeed_layout(request, base.train, deepspeed, ranks)

    with importing():
        from moe_train.tools.plan.costs import CostEstimator, choose_device
        from moe_train.training.search.traffic import Links

    hardware = choose_device(device, gpu_memory, host_memory)
    hardware = hardware._replace(ranks_per_node=ranks_per_node if hardware.is_gpu else ranks)
    if base.model.offload == "cpu" and not hardware.is_gpu:
        raise UserError("model.offload=cpu is for a GPU; give --gpu-memory, or use disk")
    data = [] if base.data.train else [f"data.train={DATA_PLACEHOLDER}"]
    return CostEstimator(request, ranks, deepspeed_layout, hardware).estimate(
        Links(ranks_per_node, link * 1e9, network * 1e9),
        arguments=[*_as_arguments(config), *overrides, *data],
        keeps_engine=deepspeed is not None,
    )


def _deepspeed_layout(
    request: Request, train: TrainConfig, deepspeed: str | os.PathLike[str] | None, ranks: int
) -> str:
    """Return the name of the strategy on which the request is read, and check it there."""
    parts = train.sequence_parallel
    if parts == 1 and train.batch_size < ranks and ranks % train.batch_size == 0:
        parts = ranks // train.batch_size  # the fewest that give every rank work
    engine = "zero2" if deepspeed is None else os.fspath(deepspeed)
    name = layout_name(engine, train.expert_parallel, parts)
    if request.on_layout(name, ranks).draft.layout.deepspeed is None:
        raise UserError(f"{deepspeed} is not a DeepSpeed file or the name of one")
    return name


def _count_gpus() -> int:
    """Return how many GPUs this machine has, or 1 for its CPU."""
    with importing():
        import torch

    return max(1, torch.cuda.device_count())


def _check_hardware(
    device: str | None,
    gpu_memory: float | None,
    host_memory: float | None,
    link: float,
    network: float,
) -> None:
    if not (0 < link < math.inf and 0 < network < math.inf):
        raise UserError("the link's and the network's speeds must be numbers of GB/s above 0")
    if device not in (None, "cpu", "cuda"):
        raise UserError(f"device must be cpu or cuda, not {device}")
    if gpu_memory is not None and (device == "cpu" or not 0 < gpu_memory < math.inf):
        raise UserError("the GPU's memory must be a number of GB above 0, and the device not cpu")
    if host_memory is not None and not 0 < host_memory < math.inf:
        raise UserError("the host's memory must be a number of GB above 0")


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
