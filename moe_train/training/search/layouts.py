"""Every parallelism strategy that a workload could run on, from the best down."""

import json
import shlex
from collections.abc import Iterator, Sequence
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
from moe_train.memory.device import Device, Verdict
from moe_train.memory.estimate import Memory, MemoryModel, ModelSizes
from moe_train.models.isolation import why_unsplit
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.objectives.factory import objective_class
from moe_train.training.memory import with_largest_micro_batch
from moe_train.training.search.traffic import Links, Traffic, estimate_traffic


class Choice(NamedTuple):
    layout: str
    micro_batch_size: int
    memory: Memory
    verdict: Verdict | None
    traffic: Traffic


def rank_layouts(
    workload: Workload, model: PreTrainedModel, device: Device, links: Links
) -> list[Choice]:
    """Return them by their time on the links, with those that fit first."""
    sizes = ModelSizes.of(model)
    ranks = workload.layout.ranks
    choices = []
    for name, candidate in _candidates(workload, model):
        if device.memory and candidate.config.train.micro_batch_size == "auto":
            candidate = with_largest_micro_batch(
                candidate, sizes, device.room(ranks), device.is_gpu
            )
        memory = MemoryModel(candidate, sizes, device.is_gpu).estimate()
        choice = Choice(
            layout=name,
            micro_batch_size=candidate.batching.micro_batch_size,
            memory=memory,
            verdict=device.verdict(memory, ranks),
            traffic=estimate_traffic(candidate, sizes, device.is_gpu, links),
        )
        choices.append(choice)
    return sorted(choices, key=_drawbacks)


def _drawbacks(choice: Choice) -> tuple[float, ...]:
    """Return what counts against a choice, the worst first. Offloading is a last resort."""
    if choice.verdict == "no":
        return 2, choice.memory.total
    # To two digits, so that memory decides between choices that the estimate cannot part.
    seconds = float(f"{choice.traffic.seconds:.2g}")
    return choice.verdict == "tight", "offload" in choice.layout, seconds, choice.memory.total


def _candidates(workload: Workload, model: PreTrainedModel) -> Iterator[tuple[str, Workload]]:
    """Yield the largest stage on each strategy that can run it, with the strategy's name."""
    ranks = workload.layout.ranks
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    can_spread_experts = not any(layer.stack.why_unspread for layer in moe_layers(model))
    is_tokenwise = objective_class(workload.config, model.config).is_tokenwise
    can_split_sequences = is_tokenwise and not why_unsplit(model)
    expert_degrees = divisors if can_spread_experts else [1]
    sequence_degrees = divisors if can_split_sequences else [1]
    for engine in WITHOUT_EXPERT_PARALLEL:
        layout, _ = named_layout(engine, ranks)
        for experts, parts in product(expert_degrees, sequence_degrees):
            config = workload.config.model_copy(deep=True)
            config.train.expert_parallel = experts
            config.train.sequence_parallel = parts
            try:
                layout.check(config)
                candidate = Workload.of(config, layout).largest_stage()
            except UserError:  # training would refuse it
                continue
            yield layout_name(engine, experts, parts), candidate


def command_for(layout: str, workload: Workload, arguments: Sequence[str], nodes: int) -> str:
    """Return the command that trains a workload on another strategy, from its `arguments`."""
    engine, experts, parts = parse_layout(layout)
    ranks = workload.layout.ranks
    overrides = {}
    if file := workload.layout.deepspeed:  # the command does not name it, so it must repeat it
        for key, (value, _) in file.fixed_settings(ranks, workload.batching.parts).items():
            overrides[key] = json.dumps(value, separators=(",", ":")).strip('"')
    if experts != workload.config.train.expert_parallel:
        overrides["train.expert_parallel"] = str(experts)
    if parts != workload.config.train.sequence_parallel:
        overrides["train.sequence_parallel"] = str(parts)

    words = [*arguments, *(f"{key}={value}" for key, value in overrides.items())]
    if engine == "fsdp":
        words.append("--fsdp")
    elif engine != "ddp":
        words += ["--deepspeed", engine]
    if nodes > 1:
        launcher = f"sbatch --nodes {nodes} --gpus-per-node {ranks // nodes} launch/slurm.sbatch"
    else:
        launcher = f"torchrun --nproc-per-node {ranks} launch/train.py"
    return f"{launcher} {shlex.join(words)}"
