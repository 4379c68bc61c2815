"""Every parallelism strategy that a workload could run on, and what each costs."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple, get_args

from moe_train.config.fields import Offload
from moe_train.config.layout import Layout
from moe_train.config.named_layouts import (
    engine_name,
    engines_for,
    layout_name,
    named_layout,
)
from moe_train.config.workload import Workload
from moe_train.errors import UserError
from moe_train.memory.device import WORKABLE_SHARE, Device, Memory, Verdict
from moe_train.memory.fitting import fitted, peak_of
from moe_train.memory.sizes import ModelSizes
from moe_train.models.isolation import why_unsplit
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.objectives.factory import objective_class
from moe_train.training.search.traffic import Links, Traffic, estimate_traffic
from moe_train.training.search.variants import Measured


class Choice(NamedTuple):
    """A strategy, with what `auto` comes to on it."""

    layout: str
    micro_batch_size: int
    memory: Memory
    verdict: Verdict | None
    traffic: Traffic
    offload: Offload  # of the frozen weights
    offloads_optimizer: bool

    @property
    def offloading(self) -> tuple[bool, int]:
        """How much it offloads, to sort by. Any of it slows a step more than traffic does."""
        return self.offloads_optimizer, get_args(Offload).index(self.offload)


def rank_layouts(measured: Measured, device: Device, links: Links) -> list[Choice]:
    """Return them by their time on the links, with those that fit first."""

    def drawbacks(choice: Choice) -> tuple[object, ...]:
        if (share := device.share(choice.memory)) > WORKABLE_SHARE:
            return True, share
        seconds = roughly(choice.traffic.seconds)
        return False, choice.offloading, choice.verdict == "tight", seconds, choice.memory.total

    choices = [
        assess(fitted(workload, measured.sizes, device), measured.sizes, device, links)
        for workload in on_each_layout(measured, device)
    ]
    return sorted(choices, key=drawbacks)


def assess(workload: Workload, sizes: ModelSizes, device: Device, links: Links) -> Choice:
    """Return the costs of a workload whose offload and micro-batch are settled."""
    layout = workload.layout
    train = workload.config.train
    stage = workload.largest_stage()
    memory = peak_of(workload, sizes, device)
    return Choice(
        layout=layout_name(engine_name(layout), train.expert_parallel, train.sequence_parallel),
        micro_batch_size=stage.batching.micro_batch_size,
        memory=memory,
        verdict=device.verdict(memory),
        traffic=estimate_traffic(stage, sizes, device, links),
        offload=workload.offload,
        offloads_optimizer=bool(layout.deepspeed and layout.deepspeed.offloads),
    )


def roughly(seconds: float) -> float:
    """Round to two digits, so that memory decides between times that the estimate cannot part."""
    return float(f"{seconds:.2g}")


def on_each_layout(
    measured: Measured, device: Device, own: Layout | None = None
) -> Iterator[Workload]:
    """Yield the workload on each strategy that can run it, and on the user's `own` engine."""
    workload, model, _ = measured
    ranks = workload.layout.ranks
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    can_spread_experts = not any(layer.stack.why_unspread for layer in moe_layers(model))
    is_tokenwise = objective_class(workload.config, model.config).is_tokenwise
    can_split_sequences = is_tokenwise and not why_unsplit(model)
    expert_degrees = divisors if can_spread_experts else [1]
    sequence_degrees = divisors if can_split_sequences else [1]
    layouts = {name: named_layout(name, ranks)[0] for name in engines_for(ranks, device.is_gpu)}
    if own:
        layouts[engine_name(own)] = own
    for layout, experts, parts in product(layouts.values(), expert_degrees, sequence_degrees):
        config = workload.config.model_copy(deep=True)
        config.train.expert_parallel = experts
        config.train.sequence_parallel = parts
        try:
            layout.check(config)
            candidate = Workload.of(config, layout)
            candidate.stages()
        except UserError:  # training would refuse it
            continue
        yield candidate
