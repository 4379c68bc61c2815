"""The bytes that one rank sends in a step, and how long the links need for them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from moe_train.config.workload import Workload
from moe_train.training.memory import Sizes, kept_gathered


class Links(NamedTuple):
    ranks_per_node: int
    link: float  # bytes a second that a rank can send within its node
    network: float  # and to other nodes


class Traffic(NamedTuple):
    """Bytes."""

    weights: int  # gathered
    gradients: int
    tokens: int  # to their experts and back
    attention: int  # under sequence parallelism
    seconds: float  # if none of it overlapped with computation

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.tokens + self.attention


class _Flow(NamedTuple):
    kind: str  # a field of `Traffic`
    sent: float
    ranks: int  # in its group
    stride: int = 1  # between those ranks' numbers

    def seconds(self, links: Links) -> float:
        local = min(self.ranks, max(1, links.ranks_per_node // self.stride))  # on one node
        crossing = (self.ranks - local) / max(1, self.ranks - 1)
        if self.kind in ("weights", "gradients"):  # a node's ranks share what it must send
            crossing /= local
        return self.sent * ((1 - crossing) / links.link + crossing / links.network)


def estimate_traffic(workload: Workload, sizes: Sizes, on_gpu: bool, links: Links) -> Traffic:
    flows = [*_parameter_flows(workload, sizes, on_gpu), *_activation_flows(workload)]
    sent = [round(sum(f.sent for f in flows if f.kind == kind)) for kind in Traffic._fields[:4]]
    return Traffic._make([*sent, sum(flow.seconds(links) for flow in flows)])


def _parameter_flows(workload: Workload, sizes: Sizes, on_gpu: bool) -> Iterator[_Flow]:
    """Of the parameters that all ranks share, and of the experts that only replicas do."""
    train, (ranks, _, fsdp) = workload.config.train, workload.layout
    passes, stage = workload.batching.accumulation, workload.layout.stage
    width = 2 if workload.holds_16_bits(on_gpu) or workload.gathers_16_bits(on_gpu) else 4
    whole = width * (sizes.total - sizes.narrow) + sizes.narrow_bytes
    experts = width * (sizes.experts - sizes.narrow_experts) + sizes.narrow_expert_bytes
    outside = whole * sizes.outside / sizes.total
    # Forward and backward each gather the weights. FSDP2 keeps those outside the blocks between.
    gathers = 2 - kept_gathered(workload, sizes)
    shared = gathers * (whole - experts) - outside * fsdp, sizes.trained - sizes.trained_experts, 1
    spread = gathers * experts, sizes.trained_experts, train.expert_parallel
    for gathered, trained, stride in (shared, spread):
        group = ranks // stride
        share = (group - 1) / group / stride  # of a tensor, in an all-gather or a reduce-scatter
        weights = passes * gathered if stage == 3 else width * trained * (stage > 0)
        # An all-reduce sends twice as much. ZeRO 1 and 2 use it, and so does gloo's reduce-scatter.
        rounds = (passes if stage >= 2 else 1) * (1 if stage == 3 and on_gpu else 2)
        yield _Flow("weights", share * weights, group, stride)
        yield _Flow("gradients", share * rounds * (4 if fsdp else width) * trained, group, stride)


def _activation_flows(workload: Workload) -> Iterator[_Flow]:
    """With tokens spread evenly over the experts, and no padding."""
    train, model, moe = workload.config.train, workload.config.model, workload.config.model.moe
    width = 4 if train.precision == "fp32" else 2
    tokens = workload.micro_batch_tokens * workload.batching.accumulation
    passes = 3 if train.activation_checkpointing else 2
    if (size := train.expert_parallel) > 1:
        elsewhere = moe.experts - moe.experts // size
        reached = 1 - math.comb(elsewhere, moe.top_k) / math.comb(moe.experts, moe.top_k)
        slots = sum(pool.slots for pool in moe.pools())
        trip = passes * (2 * width * model.hidden_size + 4 * slots) + (passes - 1) * slots
        layers = len(moe.routed_blocks(model.layers))
        layers_passed = layers * (model.paths.budget if model.paths.enabled else 1)
        yield _Flow("tokens", layers_passed * tokens * (size - 1) * reached * trip, size)
    if (size := workload.batching.parts) > 1:
        values = 2 * (model.heads + math.lcm(size, model.kv_heads)) * model.head_size
        sent = model.layers * tokens * passes * width * values * (size - 1) / size
        yield _Flow("attention", sent, size)
