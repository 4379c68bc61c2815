"""Saves the learning dynamics. No weight, controller or random state that training uses changes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from moe_train.checkpoint.dynamics import DynamicsIndex, RouterInfo, write_dynamics
from moe_train.config.workload import Workload
from moe_train.data.packing import Row, documents_in, pack
from moe_train.data.sampler import evenly_spaced
from moe_train.diagnostics.probes import CONNECTIONS, probe, route_key
from moe_train.engines.engine import Engine
from moe_train.models.held_weights import encodings, supplied
from moe_train.models.initial_weights import plain_name, whole_shards
from moe_train.models.isolation import Isolation, isolation_of, takes_packed_batches
from moe_train.models.moe.routed_layer import routing_context
from moe_train.objectives.objective import Objective, mean_loss, outcome_of
from moe_train.progress import progress
from moe_train.records import DTYPES, Batch, Shard
from moe_train.routing.context import PATHS
from moe_train.training.batch_source import BatchSource
from moe_train.training.counts import global_counts
from moe_train.training.eval_passes import EvalPasses
from moe_train.training.plan import RunPlan
from moe_train.training.step import prepare_batches
from moe_train_kernels.matrices import Quantized, borrowed, decoded

_MOST_PROBE_TOKENS = 8192
_FP16_LOSS_SCALE = 1024.0


class DynamicsRecorder:
    """Records the weights, activations, routes and gradients of the probed modules."""

    def __init__(
        self,
        plan: RunPlan,
        objective: Objective,
        batches: BatchSource,
        passes: EvalPasses,
        probed: list[str],
    ) -> None:
        corpus = plan.corpus
        self._folder = plan.folder
        self._corpus = corpus
        self._objective = objective
        self._batches = batches
        self._passes = passes
        self._engine = passes.engine
        self._probed = probed
        self._source_names = list(dict.fromkeys([*corpus.val, *corpus.train]))
        self._source_numbers = {
            store: self._source_names.index(name)
            for name, store in [*corpus.train.items(), *corpus.val.items()]
        }

    @progress("probing the model")
    def save(self, step: int, stage: Workload) -> None:
        """Write a step's dynamics into the run's folder. Every rank takes part."""
        shards = {}
        for shard in self._probed_weights():
            shards[f"weights/{plain_name(shard.name)}"] = shard
        token_ids: set[int] = set()
        for label, sequences in self._samples(step, stage).items():
            tensors = self._activations(sequences, stage)
            token_ids.update(tensors["ids"].tolist())
            if self._engine.ranks.is_first:
                for shard in whole_shards(tensors.items()):
                    shards[f"{label}/{shard.name}"] = shard
            for shard in self._gradients(sequences, step, stage):
                shards[f"{label}/gradients/{plain_name(shard.name)}"] = shard
        write_dynamics(self._folder, self._index(step, token_ids), shards, self._engine.ranks)

    def _samples(self, step: int, stage: Workload) -> dict[str, list[Row]]:
        """Return the sequences to run, by their label in the saved files."""
        settings = stage.config.dynamics
        length = stage.config.data.seq_len
        count = settings.rows or min(stage.batching.rows, _MOST_PROBE_TOKENS // length)
        samples = {"probe": evenly_spaced(self._corpus.val.values(), length, count)}
        if settings.training_batch:
            samples["train"] = self._batches.sequences(step)
        return samples

    def _index(self, step: int, token_ids: set[int]) -> DynamicsIndex:
        anatomy = self._engine.anatomy
        decode = partial(self._corpus.tokenizer.decode, clean_up_tokenization_spaces=False)
        blocks = {
            plain_name(name): anatomy.numbers[layer] for name, layer in anatomy.stacks.items()
        }
        return DynamicsIndex(
            step=step,
            sources=self._source_names,
            pieces={token: decode([token]) for token in sorted(token_ids)},
            routers=dict(_routers(self._engine)),
            stacks=blocks,
            selected={
                block: layer.stack.selected_experts.among
                for block, layer in zip(anatomy.numbers, anatomy.layers, strict=True)
                if layer.stack.selected_experts
            },
        )

    def _activations(self, sequences: list[Row], stage: Workload) -> dict[str, Tensor]:
        """Return what the probe sees of each token. Every rank runs all, so none need gather."""
        forward = partial(probe, self._engine.model, self._probed)
        parts: dict[str, list[Tensor]] = defaultdict(list)
        tokens_so_far = 0
        for batch, source in self._batches_in_order(sequences, stage):
            tensors = self._passes.observe(forward, batch)
            tensors["sources"] = torch.full((int(batch.valid.sum()),), source)
            for key, tensor in tensors.items():
                numbers_tokens = key.endswith("/tokens")
                parts[key].append(tensor + tokens_so_far if numbers_tokens else tensor)
            tokens_so_far += len(tensors["ids"])
        joined = {key: torch.cat(tensors) for key, tensors in parts.items()}
        for key in joined:
            if key.startswith(CONNECTIONS):  # each batch gave a sum over its tokens
                joined[key] = joined[key].sum(0) / tokens_so_far
        return joined

    def _batches_in_order(
        self, sequences: list[Row], stage: Workload
    ) -> Iterator[tuple[Batch, int]]:
        """Yield prepared batches that keep the tokens' order, each with its source's number.

        A batch is of one source, since an objective may add sequences to it.
        """
        isolation = isolation_of(self._engine.model)
        size = stage.batching.micro_batch_size if takes_packed_batches(self._engine.model) else 1
        for source, group in groupby(sequences, lambda row: self._source_numbers[row[0]]):
            of_source = list(group)
            for start in range(0, len(of_source), size):
                packed = pack(of_source[start : start + size], stage.config.data.seq_len)
                batch = self._objective.prepare(packed)
                for part in documents_in(batch) if isolation is Isolation.SEQUENCES else [batch]:
                    yield part, source

    def _gradients(self, sequences: list[Row], step: int, stage: Workload) -> list[Shard]:
        """Return the gradients of the objective's mean loss, from a step that is not applied."""
        engine = self._engine
        trained = engine.anatomy.components.keys() - engine.frozen
        if not any(map(self._is_probed, trained)):
            return []
        batches = _micro_batches(sequences, stage, engine.ranks.rank)
        batches = prepare_batches(engine, self._objective, batches)
        terms = global_counts(self._objective, batches, engine.ranks).terms
        forward = self._passes.autocast()(partial(outcome_of, self._objective, engine.model))
        needs_scaling = stage.config.train.precision == "fp16" and engine.dtype == torch.float32
        scale = _FP16_LOSS_SCALE if needs_scaling else 1.0

        torch.manual_seed(step)  # for any dropout. The next step seeds itself
        with engine.rehearsing():
            for number, batch in enumerate(batches, 1):
                self._passes.note_progress()
                with (
                    engine.micro_step(number, len(batches)),
                    routing_context(engine.anatomy.layers, batch),
                ):
                    loss = mean_loss(engine.forward(forward, batch).loss, terms)
                    engine.backward(loss * scale)
            scale *= engine.gradient_scale
            gradients = [
                shard._replace(values=shard.values.float() / scale)
                for shard in self._probed_matrices(engine.gradients())
            ]
            engine.step(apply=False)
        return gradients

    def _probed_weights(self) -> Iterator[Shard]:
        """Yield this rank's shards of the probed modules' matrices, decoded if they need it."""
        engine = self._engine
        quantized = encodings(engine.model)
        outside = supplied(engine.model)
        shards = [shard for shard in engine.weights() if shard.name not in outside]
        yield from self._probed_matrices([shard for shard in shards if shard.name not in quantized])
        by_name = {shard.name: shard for shard in shards}
        for name in filter(self._is_probed, quantized | outside):  # in one order on all ranks
            encoding = quantized.get(name)
            dtype = DTYPES[encoding.format.rounding] if encoding else torch.float32
            if name not in outside:
                whole = Quantized(_gathered(engine, by_name[name]), quantized[name])
                if engine.ranks.is_first:
                    yield from whole_shards([(name, whole.decode(dtype).contiguous())])
            elif engine.owns(name):
                with borrowed(outside[name]) as matrix:
                    own_part = decoded(matrix, dtype).to("cpu", copy=True)
                yield engine.in_whole(Shard(name, tuple(own_part.shape), 0, own_part.flatten()))

    def _probed_matrices(self, shards: list[Shard]) -> list[Shard]:
        """Return the shards that this rank is to save of the probed modules' matrices."""
        return [
            shard
            for shard in shards
            if len(shard.shape) > 1
            and self._engine.owns(shard.name)
            and self._is_probed(shard.name)
        ]

    def _is_probed(self, parameter: str) -> bool:
        return any(parameter.startswith(f"{module}.") for module in self._probed)


def _gathered(engine: Engine, shard: Shard) -> Tensor:
    """Return a whole integer tensor on every rank. A shard may end within a row."""
    whole = torch.zeros(shard.shape, dtype=shard.values.dtype, device=engine.ranks.device)
    if engine.owns(shard.name):
        whole.view(-1)[shard.start :][: len(shard.values)] = shard.values
    return engine.ranks.sum(whole)


def _micro_batches(sequences: list[Row], stage: Workload, rank: int) -> list[Batch]:
    """Return a rank's share of the sequences. Padding gives all ranks batches of one shape."""
    batching = stage.batching
    length = stage.config.data.seq_len
    batch_count = math.ceil(len(sequences) / (batching.ranks * batching.micro_batch_size))
    batch_size = math.ceil(len(sequences) / (batching.ranks * batch_count))
    store, _ = sequences[0]
    padding = (store, store.row_count(length))  # past a store's end, a sequence is padding
    share = sequences[batching.reader(rank) :: batching.ranks]
    share += [padding] * (batch_count * batch_size - len(share))
    return [pack(share[index::batch_count], length) for index in range(batch_count)]


def _routers(engine: Engine) -> Iterator[tuple[str, RouterInfo]]:
    """Yield each router's description, with the key of its routes in the saved files."""
    for block, layer in zip(engine.anatomy.numbers, engine.anatomy.layers, strict=True):
        for number, (name, router, first) in enumerate(layer.groups):
            info = RouterInfo(layer=block, group=name or None, first=first, experts=router.experts)
            yield route_key(block, number), info
        if layer.path_router:
            paths = list(map(str, layer.path_router.paths.choices))
            info = RouterInfo(layer=block, group=None, experts=len(paths), paths=paths)
            yield route_key(block, PATHS), info
