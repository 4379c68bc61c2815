"""Every layout that a job could run on, from the best down."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from transformers import PreTrainedModel

from moe_train.config.named_layouts import (
    WITHOUT_EXPERT_PARALLEL,
    layout_name,
    named_layout,
    parse_layout,
)
from moe_train.config.workload import Workload
from moe_train.errors import UserError
from moe_train.models.isolation import why_unsplit
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.objectives.factory import objective_class
from moe_train.tools.plan.fit import Device, Verdict
from moe_train.tools.plan.traffic import Links, Traffic, estimate_traffic
from moe_train.training.memory import with_largest_micro_batch
from moe_train.training.memory_model import Memory, MemoryModel, ModelSizes


class Choice(NamedTuple):
    layout: str
    micro_batch_size: int
    memory: Memory
    verdict: Verdict | None
    traffic: Traffic


def rank_layouts(
    workload: Workload, model: PreTrainedModel, device: Device, links: Links
) -> list[Choice]:
    """Those that fit come first, by their time on the links. Offloading is a last resort."""
    sizes, choices = ModelSizes.of(model), []
    for name, own in _candidates(workload, model):
        if device.memory and own.config.train.micro_batch_size == "auto":
            own = with_largest_micro_batch(own, sizes, device.room(own.layout.ranks), device.is_gpu)
        memory = MemoryModel(own, sizes, device.is_gpu).estimate()
        traffic = estimate_traffic(own, sizes, device.is_gpu, links)
        verdict = device.verdict(memory, own.layout.ranks)
        choices.append(Choice(name, own.batching.micro_batch_size, memory, verdict, traffic))

    def merit(choice: Choice) -> tuple[float, ...]:
        if choice.verdict == "no":
            return 2, choice.memory.total
        # To two digits, so that memory decides between layouts that the estimate cannot part.
        seconds = float(f"{choice.traffic.seconds:.2g}")
        return choice.verdict == "tight", "offload" in choice.layout, seconds, choice.memory.total

    return sorted(choices, key=merit)


def _candidates(workload: Workload, model: PreTrainedModel) -> Iterator[tuple[str, Workload]]:
    ranks, layers = workload.layout.ranks, moe_layers(model)
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    spreads = not any(layer.stack.why_unspread for layer in layers)
    splits = objective_class(workload.config, model.config).is_tokenwise and not why_unsplit(model)
    for base in WITHOUT_EXPERT_PARALLEL:
        layout = named_layout(base, ranks)[0]
        for experts, parts in product(sizes if spreads else [1], sizes if splits else [1]):
            config = workload.config.model_copy(deep=True)
            config.train.expert_parallel, config.train.sequence_parallel = experts, parts
            with suppress(UserError):  # it is no candidate
                layout.check(config)
                own = Workload.of(config, layout).largest_stage()
                yield layout_name(base, experts, parts), own


def command_for(layout: str, workload: Workload, settings: Sequence[str], nodes: int) -> str:
    """`settings` are the arguments that gave the job, with which its DeepSpeed file agrees."""
    (base, experts, parts), (ranks, file, _) = parse_layout(layout), workload.layout
    fixed = file.fixed_settings(ranks, workload.batching.parts) if file else {}
    values = {
        key: json.dumps(value, separators=(",", ":")).strip('"')
        for key, (value, _) in fixed.items()
    }
    wanted = {"expert_parallel": experts, "sequence_parallel": parts}
    values |= {
        f"train.{key}": str(n)
        for key, n in wanted.items()
        if n != getattr(workload.config.train, key)
    }
    words = [*settings, *map("=".join, values.items())]
    words += {"ddp": [], "fsdp": ["--fsdp"]}.get(base, ["--deepspeed", base])
    if nodes > 1:
        start = f"sbatch --nodes {nodes} --gpus-per-node {ranks // nodes} launch/slurm.sbatch"
    else:
        start = f"torchrun --nproc-per-node {ranks} launch/train.py"
    return f"{start} {shlex.join(words)}"
