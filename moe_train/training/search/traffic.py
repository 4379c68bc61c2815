"""The bytes that one rank sends in a step, and how long the links need for them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from moe_train.config.named_layouts import LINK_SPEED, NETWORK_SPEED
from moe_train.config.workload import Workload
from moe_train.memory.device import Device
from moe_train.memory.estimate import MemoryModel
from moe_train.memory.sizes import ModelSizes


class Links(NamedTuple):
    ranks_per_node: int
    link: float = LINK_SPEED * 1e9  # bytes a second that a rank can send within its node
    network: float = NETWORK_SPEED * 1e9  # and to other nodes


class Traffic(NamedTuple):
    """Bytes that one rank sends in one step."""

    weights: int  # gathered
    gradients: int
    tokens: int  # to their experts and back
    attention: int  # under sequence parallelism
    seconds: float  # if none of it overlapped with computation

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.tokens + self.attention


class _Flow(NamedTuple):
    """Bytes that a rank sends within one process group."""

    kind: Literal["weights", "gradients", "tokens", "attention"]
    sent: float
    group_size: int
    stride: int = 1  # between the numbers of the group's ranks

    def seconds(self, links: Links) -> float:
        on_one_node = min(self.group_size, max(1, links.ranks_per_node // self.stride))
        crossing = (self.group_size - on_one_node) / max(1, self.group_size - 1)
        if self.kind in ("weights", "gradients"):  # a node's ranks share what it must send
            crossing /= on_one_node
        return self.sent * ((1 - crossing) / links.link + crossing / links.network)


def estimate_traffic(
    workload: Workload, sizes: ModelSizes, device: Device, links: Links
) -> Traffic:
    flows = [*_parameter_flows(workload, sizes, device), *_activation_flows(workload)]
    sent: dict[str, float] = defaultdict(float)
    for flow in flows:
        sent[flow.kind] += flow.sent
    return Traffic(
        weights=round(sent["weights"]),
        gradients=round(sent["gradients"]),
        tokens=round(sent["tokens"]),
        attention=round(sent["attention"]),
        seconds=sum(flow.seconds(links) for flow in flows),
    )


def _parameter_flows(workload: Workload, sizes: ModelSizes, device: Device) -> Iterator[_Flow]:
    """Yield those of the parameters that all ranks share, and of experts, which replicas share."""
    layout = workload.layout
    micro_batches = workload.batching.accumulation
    memory = MemoryModel(workload, sizes, device)
    width = memory.gathered_width
    gradient_width = 4 if layout.fsdp else width
    reductions = micro_batches if layout.stage >= 2 else 1
    # An all-reduce sends twice as much. ZeRO 1 and 2 use it, and so does gloo's reduce-scatter.
    if not (layout.stage == 3 and device.is_gpu):
        reductions *= 2

    def flows(gathered_bytes: float, trained: int, stride: int) -> Iterator[_Flow]:
        group_size = layout.ranks // stride
        # The share of a tensor that a rank sends in an all-gather or a reduce-scatter.
        share = (group_size - 1) / group_size / stride
        if layout.stage == 3:
            yield _Flow("weights", share * micro_batches * gathered_bytes, group_size, stride)
        elif layout.stage > 0:  # each rank publishes the part that it has updated
            yield _Flow("weights", share * width * trained, group_size, stride)
        yield _Flow("gradients", share * reductions * gradient_width * trained, group_size, stride)

    gathers = 2 - memory.kept_gathered()  # forward and backward each gather the weights
    all_bytes = sizes.whole.nbytes(width)
    expert_bytes = sizes.experts.nbytes(width)
    shared_bytes = gathers * (all_bytes - expert_bytes)
    if layout.fsdp:  # it keeps those outside the blocks from forward to backward
        shared_bytes -= all_bytes * sizes.outside_blocks / sizes.whole.total
    yield from flows(shared_bytes, sizes.whole.trained - sizes.experts.trained, 1)
    expert_parallel = workload.config.train.expert_parallel
    yield from flows(gathers * expert_bytes, sizes.experts.trained, expert_parallel)


def _activation_flows(workload: Workload) -> Iterator[_Flow]:
    """Yield those of expert and sequence parallelism, for even routing and no padding."""
    train = workload.config.train
    model = workload.config.model
    moe = model.moe
    width = 4 if train.precision == "fp32" else 2
    tokens = workload.micro_batch_tokens * workload.batching.accumulation
    passes = 3 if train.activation_checkpointing else 2

    group_size = train.expert_parallel
    if group_size > 1:
        # The chance that a token chooses at least one of another rank's experts.
        elsewhere = moe.experts - moe.experts // group_size
        reaches = 1 - math.comb(elsewhere, moe.top_k) / math.comb(moe.experts, moe.top_k)
        slots = sum(pool.slots for pool in moe.pools())
        # A token goes there and back with its routing weights. Its choices go only forward.
        trip = passes * (2 * width * model.hidden_size + 4 * slots) + (passes - 1) * slots
        layers: float = len(moe.routed_blocks(model.layers)) + model.mtp
        if model.paths.enabled:
            layers *= model.paths.budget
        yield _Flow("tokens", layers * tokens * (group_size - 1) * reaches * trip, group_size)

    group_size = workload.batching.parts
    if group_size > 1:  # the queries and the output, and the keys and the values
        values = 2 * (model.heads + math.lcm(group_size, model.kv_heads)) * model.head_size
        blocks = model.layers + model.mtp
        sent = blocks * tokens * passes * width * values * (group_size - 1) / group_size
        yield _Flow("attention", sent, group_size)
