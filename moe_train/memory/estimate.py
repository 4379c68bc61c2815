"""The memory that one rank needs. docs/results.md says how close the estimate comes."""

from typing import NamedTuple

from moe_train.config.seams import OPTIMIZERS
from moe_train.config.workload import Workload
from moe_train.memory.activations import ActivationModel
from moe_train.memory.device import Device, Memory
from moe_train.memory.sizes import ModelSizes
from moe_train.optim.trial import values_per_weight

# Python, torch and transformers, and what the allocator holds on to. A GPU's own is not counted.
_PROCESS_BYTES = 600_000_000
_DEEPSPEED_BYTES = 150_000_000
_TOKENIZER_BYTES = 1_800  # for each token, with the merges and what reading them leaves on the heap
# DeepSpeed's defaults, in elements.
_DEFAULT_BUCKET_SIZE = 500_000_000
_DEFAULT_LIVE_PARAMETERS = 1_000_000_000
_RESIDENT_LAYERS = 2  # under offload: the one that computes, and the one that is being fetched


class Uses(NamedTuple):
    """Bytes by what takes them, in words."""

    device: dict[str, int]  # of one rank
    host: dict[str, int]  # of all of a node's ranks, beside their GPUs


class _Placement(NamedTuple):
    """Where the bytes of a rank's weights are."""

    trained: float  # on its device, with the frozen vectors, such as norms
    frozen_experts: float = 0  # on its device
    frozen_dense: float = 0
    offloaded: float = 0  # on the host, beside a GPU
    shared: float = 0  # the part of its host memory that the node's other ranks may have too
    on_node: float = 0  # what all of them have of that kind, counted once
    is_mapped: bool = False  # whether that is pages of files

    @property
    def on_device(self) -> float:
        return self.trained + self.frozen_experts + self.frozen_dense


class MemoryModel:
    """A rank's memory for one stage of a workload, whose precision is no longer `auto`.

    `estimate` and `lower_bound` divide the weights and the optimizer's state among the ranks in
    the same way. The bound leaves out whatever some engine, kernel or objective can do without.
    A width is the bytes of one value.
    """

    def __init__(self, workload: Workload, sizes: ModelSizes, device: Device) -> None:
        on_gpu = device.is_gpu
        self._workload = workload
        self._config = workload.config
        self._sizes = sizes
        self._on_gpu = on_gpu
        self._ranks = workload.layout.ranks
        self._ranks_here = min(self._ranks, device.ranks_per_node)
        self._zero_stage = workload.layout.stage  # FSDP2 counts as stage 3
        self._deepspeed = workload.layout.deepspeed
        self._deepspeed_settings = workload.deepspeed_settings(on_gpu) or {}
        # The share of the routed experts that expert parallelism leaves to other ranks.
        self._elsewhere = 1 - 1 / self._config.train.expert_parallel
        self._stored_width = 2 if workload.holds_16_bits(on_gpu) else 4
        # Of a weight as the model computes with it.
        self.gathered_width = 2 if workload.gathers_16_bits(on_gpu) else self._stored_width
        self.process_bytes = _PROCESS_BYTES + _TOKENIZER_BYTES * sizes.vocabulary
        if self._deepspeed:
            self.process_bytes += _DEEPSPEED_BYTES
        self._activations = ActivationModel(workload, sizes, on_gpu, self.gathered_width)

    def estimate(self) -> Memory:
        """Return the expected peak of a step."""
        trained = self._sizes.whole.trained
        stepped = self._stepped(trained)
        summed_in = self._deepspeed_settings.get("data_types", {}).get("grad_accum_dtype")
        gradient_width = 4 if summed_in == "fp32" else self._stored_width
        gradients = gradient_width * (stepped if self._zero_stage >= 2 else self._local(trained))
        # DeepSpeed steps an fp32 copy of the weights, with a flat fp32 copy of their gradients.
        has_copies = self._deepspeed and (self._zero_stage or self._stored_width == 2)
        copy = 4 * stepped if has_copies else 0
        optimizer = 4 * self.optimizer_values() * stepped + copy
        offloaded = 0.0
        if self._offloads_optimizer:
            offloaded = optimizer + copy
            optimizer = copy = 0

        activations, at_the_end = self._activations.estimate()
        if self._frees_gradients:  # so they grow as the activations go, and one end is the peak
            gradients, activations = max((0, activations), (gradients, at_the_end), key=sum)
        overhead = self._in_flight()
        # The gradients' copy comes when the activations have gone. A GPU reuses their memory, and
        # glibc keeps it for the next step.
        if self._on_gpu:
            overhead += max(0, copy - activations)
        else:
            overhead += copy + self.process_bytes
        own_host = self.process_bytes if self._on_gpu else 0
        return self._memory(gradients, optimizer, activations, overhead, offloaded, own_host)

    def lower_bound(self) -> Memory:
        """Return what a rank is sure to hold: in the update, or before backward if that is more."""
        optim = self._config.optim
        # A user's optimizer may keep its state in fewer bits.
        values = values_per_weight(optim, 1) if optim.name in OPTIMIZERS.built_in else 0
        # A sharded update is in fp32.
        width = 4 if self._zero_stage else self._stored_width
        gradients = width * self._stepped(self._sizes.surely_trained)
        optimizer = values * gradients
        offloaded = 0.0
        if self._offloads_optimizer:
            offloaded = gradients + optimizer
            gradients = optimizer = 0
        in_update = self._memory(gradients, optimizer, 0, 0, offloaded)
        before_backward = self._memory(0, 0, self._activations.least(), 0, offloaded)
        return max(in_update, before_backward, key=lambda memory: memory.total)

    def uses(self) -> Uses:
        """Return the estimate by what takes the memory."""
        memory = self.estimate()
        placement = self._placement()
        is_offloaded = self._workload.offload != "none"
        experts = "the experts in use" if is_offloaded else "frozen experts"
        process = 0 if self._on_gpu else self.process_bytes
        device = {
            experts: placement.frozen_experts,
            "other frozen weights": placement.frozen_dense,
            "trained weights": placement.trained,
            "gradients": memory.gradients,
            "optimizer state": memory.optimizer,
            "activations": memory.activations,
            "buffers and copies": memory.overhead - process,
            "the process": process,
        }
        host = {}
        if self._on_gpu:
            host = {
                "frozen experts": placement.on_node,
                "sharded weights": self._ranks_here * (placement.offloaded - placement.shared),
                "optimizer state": self._ranks_here * (memory.offloaded - placement.offloaded),
                "the processes": self._ranks_here * self.process_bytes,
            }
        return Uses(_largest_first(device), _largest_first(host))

    def optimizer_values(self) -> float:
        """Return how many values the optimizer keeps for the mean trained weight."""
        in_blocks = 1 - self._sizes.outside_blocks / self._sizes.whole.total
        return values_per_weight(self._config.optim, in_blocks)

    def kept_gathered(self) -> float:
        """Return the share of a rank's weights that ZeRO-3 holds from forward to backward.

        Its prefetching runs ahead up to a limit, and what it has met again is not released.
        """
        if self._deepspeed is None:
            return 0
        live = self._deepspeed.get("zero_optimization.stage3_max_live_parameters")
        if live is None:
            live = _DEFAULT_LIVE_PARAMETERS
        return min(1, float(live) / self._local_count)

    def _memory(
        self,
        gradients: float,
        optimizer: float,
        activations: float,
        overhead: float,
        offloaded: float,
        own_host: float = 0,
    ) -> Memory:
        """Add the weights to these bytes, and sum up what the node's ranks need of their host."""
        placement = self._placement()
        on_device = placement.on_device, gradients, optimizer, activations, overhead
        offloaded += placement.offloaded
        own_host += (offloaded if self._on_gpu else sum(on_device)) - placement.shared
        host = self._ranks_here * own_host + placement.on_node
        mapped = placement.on_node if placement.is_mapped else 0
        return Memory(*map(int, (*on_device, offloaded, host, mapped)))

    @property
    def _offloads_optimizer(self) -> bool:
        return bool(self._on_gpu and self._deepspeed and self._deepspeed.offloads)

    @property
    def _frees_gradients(self) -> bool:
        """Whether no gradient takes memory during a forward pass. Buckets and sums would."""
        is_alone = self._ranks == 1 and not self._deepspeed
        return self._on_gpu and is_alone and self._workload.batching.accumulation == 1

    # Where the weights are.

    def _placement(self) -> _Placement:
        sizes = self._sizes
        width = self._stored_width
        experts = sizes.frozen_experts.nbytes(width)
        dense = sizes.frozen.nbytes(width) - experts
        trained: float = sizes.whole.nbytes(width) - experts - dense
        if self._zero_stage == 3:
            shards = _Placement(trained / self._ranks, experts / self._ranks, dense / self._ranks)
            key = "zero_optimization.offload_param.device"
            is_on_host = self._on_gpu and self._deepspeed and self._deepspeed.get(key) == "cpu"
            return _Placement(0, offloaded=shards.on_device) if is_on_host else shards
        trained -= self._elsewhere * (sizes.experts.nbytes(width) - experts)
        whole = _Placement(trained, (1 - self._elsewhere) * experts, dense)
        if self._on_gpu:
            return whole if self._workload.offload == "none" else self._beside_a_gpu(whole)
        return self._mapped(whole) if self._config.freezes_stored_weights else whole

    def _beside_a_gpu(self, whole: _Placement) -> _Placement:
        """Leave the frozen experts on the host, or in their files, but for two layers'."""
        in_use = self._experts_in_use()
        is_mapped = self._workload.offload == "disk"
        on_host = in_use if is_mapped else whole.frozen_experts
        return whole._replace(
            frozen_experts=in_use,
            offloaded=on_host,
            shared=on_host,
            on_node=self._distinct_parts * on_host,
            is_mapped=is_mapped,
        )

    def _mapped(self, whole: _Placement) -> _Placement:
        """Keep the frozen matrices in their files, whose pages the ranks of a CPU share."""
        sizes = self._sizes
        width = self._stored_width
        output = 0 if sizes.output.trained else sizes.output.nbytes(width)
        embedding = 0 if sizes.embedding.trained else sizes.embedding.nbytes(width)
        if self._workload.offload == "disk":
            experts = self._experts_in_use()
            dense_in_blocks = (
                block.frozen.nbytes(width) - block.frozen_experts.nbytes(width)
                for block in sizes.blocks
            )
            dense = _RESIDENT_LAYERS * max(dense_in_blocks, default=0)
            if output > (experts + dense) / _RESIDENT_LAYERS:  # it takes the place of one block
                experts /= _RESIDENT_LAYERS
                dense = dense // _RESIDENT_LAYERS + output
            resident = whole._replace(frozen_experts=experts, frozen_dense=dense)
        elif self._config.model.quantize:  # no file has what a rank quantises for itself
            in_files = output + embedding
            return whole._replace(shared=in_files, on_node=in_files, is_mapped=True)
        else:  # all of the embedding too, since the kernel may map 2 MB around each row
            resident = whole
        return resident._replace(
            shared=resident.frozen_experts + resident.frozen_dense,
            on_node=self._distinct_parts * resident.frozen_experts + resident.frozen_dense,
            is_mapped=True,
        )

    def _experts_in_use(self) -> float:
        """Return the bytes of the frozen experts that an offloading rank holds at once."""
        layers = [block.frozen_experts.nbytes(self._stored_width) for block in self._sizes.blocks]
        count = min(_RESIDENT_LAYERS, sum(size > 0 for size in layers))
        return count * max(layers, default=0) * (1 - self._elsewhere)

    @property
    def _distinct_parts(self) -> int:
        """How many different parts of the experts the ranks of one node have."""
        return min(self._ranks_here, self._config.train.expert_parallel)

    # How the ranks divide the work.

    @property
    def _local_count(self) -> float:
        """The parameters that this rank computes with."""
        return self._sizes.whole.total - self._elsewhere * self._sizes.experts.total

    def _local(self, trained: int) -> float:
        """Return how many of so many trained parameters this rank computes with."""
        return trained - self._elsewhere * self._sizes.experts.trained

    def _stepped(self, trained: int) -> float:
        """Return how many of so many trained parameters this rank's optimizer updates."""
        return trained / self._ranks if self._zero_stage else self._local(trained)

    def _in_flight(self) -> float:
        """Return the bytes of the gradients being reduced, and of the weights being gathered."""
        sizes = self._sizes
        width = self.gathered_width
        blocks = set(sizes.blocks)
        # A block's whole gradient exists before it is reduced.
        trained = (each.whole.trained - self._elsewhere * each.experts.trained for each in blocks)
        in_flight = width * max(trained, default=0)
        if self._zero_stage == 3:
            mean_width = sizes.whole.nbytes(width) / sizes.whole.total
            copied = self._local_count
            if self._config.train.expert_parallel == self._ranks:  # no expert has a replica
                copied -= sizes.experts.total / self._ranks
            kept = mean_width * self.kept_gathered() * copied
            gathered = (
                each.whole.nbytes(width) - self._elsewhere * each.experts.nbytes(width)
                for each in blocks
            )
            block = max(gathered, default=0)
            if self._workload.layout.fsdp:  # in forward, it copies out of the second of two buffers
                in_flight = max(in_flight, block)
            in_flight += max(kept, 2 * block + max(2, mean_width) * sizes.outside_blocks)
        if self._deepspeed_settings and self._zero_stage:
            zero = self._deepspeed_settings["zero_optimization"]
            bucket = float(zero.get("reduce_bucket_size", _DEFAULT_BUCKET_SIZE))
            # One bucket fills while another is being reduced, and gloo copies both.
            buckets = 2 if self._on_gpu else 4
            # A CPU gives memory only to the part of a bucket that is written.
            most = self._local_count if self._on_gpu else self._local(sizes.whole.trained)
            in_flight += buckets * width * min(bucket, most)
        return in_flight


def _largest_first(uses: dict[str, float]) -> dict[str, int]:
    ordered = sorted(uses.items(), key=lambda use: use[1], reverse=True)
    return {name: int(size) for name, size in ordered if size >= 1}
