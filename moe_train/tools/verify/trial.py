"""The steps of a trial: recorded on one process, then repeated on a layout from its states."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from moe_train.checkpoint.reader import Checkpoint
from moe_train.checkpoint.writer import Save
from moe_train.diagnostics.gradients import squared_norms
from moe_train.engines.distributed.host import tune_allocator
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import TrainingError
from moe_train.loading.materialization import fill_engine
from moe_train.loading.run_source import RunSource
from moe_train.models.components import COMPONENTS
from moe_train.models.initial_weights import fill_from, plain_name, saved_buffers
from moe_train.records import IGNORE, Batch, Shard, StepResult
from moe_train.seeds import derive_seed
from moe_train.tools.verify.replay import RouteReplay
from moe_train.tools.verify.report import FP32, SIXTEEN_BIT, StepDifference
from moe_train.training.batches import CorpusBatches
from moe_train.training.build import build_engine, build_parts
from moe_train.training.plan import RunPlan
from moe_train.training.precision import LossScale, precision_at
from moe_train.training.step import probe_documents, run_step, step_settings

_LOSS_SCALE = 1024.0  # low enough that no fp16 step of a trial overflows
# Values smaller than this share of their surroundings are mostly rounding.
_NEGLIGIBLE = 1e-3


class RecordedStep(NamedTuple):
    losses: dict[str, float]
    grad_norms: dict[str, float]
    clipped_norms: dict[str, float]


class Trial:
    """A few steps of a plan, on this rank.

    The scratch folder holds the one process's state before each step, and its gradients and routes.
    """

    def __init__(self, plan: RunPlan, ranks: Ranks, scratch: Path) -> None:
        self._plan = plan
        self._scratch = scratch
        tune_allocator(plan.workload)
        self._parts = build_parts(plan, ranks)
        self._batches = CorpusBatches(plan.workload, plan.corpus.train)
        self._engine = build_engine(self._parts.model, plan.workload, ranks)

    def record(self, steps: int) -> list[RecordedStep]:
        """Take the steps on one process, and save all that `compare` needs of them."""
        engine = self._engine
        fill_engine(engine, self._parts.weights, self._plan.config)
        self._save_state(0)
        recorded = []
        for step in range(1, steps + 1):
            routes = RouteReplay(engine.model)
            result, gradients = self._take_step(step, routes)
            if not result.applied:
                raise TrainingError(f"step {step} is not finite even on one process")
            tensors = {shard.name: shard.values for shard in gradients}
            save_file(tensors | routes.recorded, self._tensors_path(step))
            self._save_state(step)
            recorded.append(RecordedStep(_losses(result), result.grad_norms, result.clipped_norms))
        return recorded

    def compare(self, recorded: list[RecordedStep]) -> list[StepDifference]:
        """Repeat each recorded step from the state before it, so that no difference builds up."""
        return [self._compare_step(step, expected) for step, expected in enumerate(recorded, 1)]

    def _compare_step(self, step: int, expected: RecordedStep) -> StepDifference:
        engine = self._engine
        checkpoint = Checkpoint(self._state_path(step - 1))
        before = RunSource(checkpoint).with_heads()
        after = RunSource(Checkpoint(self._state_path(step))).with_heads()
        tensors = load_file(self._tensors_path(step))
        fill_engine(engine, before, self._plan.config)
        checkpoint.restore_optimizer(engine)
        routes = RouteReplay(engine.model, tensors)
        result, gradients = self._take_step(step, routes)

        gaps = [gap for rank_gaps in engine.ranks.on_each(routes.gaps) for gap in rank_gaps]
        loss_differences = [
            _relative(value - expected.losses[name], expected.losses[name], least_size=1)
            for name, value in _losses(result).items()
        ]
        return StepDifference(
            step=step,
            loss=max(loss_differences),
            gradients=self._gradient_differences(result, gradients, expected, tensors),
            update=self._update_difference(before, after),
            flipped=len(gaps),
            widest_gap=max(gaps, default=0.0),
            tolerance=FP32 if self._plan.config.train.precision == "fp32" else SIXTEEN_BIT,
        )

    def _take_step(self, step: int, routes: RouteReplay) -> tuple[StepResult, list[Shard]]:
        """Return a step's result, and copies of the clipped gradients that this rank owns."""
        engine = self._engine
        config = self._plan.config
        objective = self._parts.objective
        gradients = []

        def copy_gradients(clipped: list[Shard]) -> None:
            for shard in clipped:
                if engine.owns(shard.name):
                    values = shard.values.float() / engine.gradient_scale
                    gradients.append(shard._replace(values=values))

        batches = self._ragged_batches(step)
        probe_documents(engine, precision_at(config.train, step))
        engine.restore_gradient_scale(_LOSS_SCALE)
        steps = max(step, self._plan.steps)
        settings = step_settings(config, step, steps, engine, LossScale(_LOSS_SCALE))
        with routes.watching(), objective.at(step, steps):
            result = run_step(engine, objective, batches, settings, copy_gradients)
        return result, gradients

    def _ragged_batches(self, step: int) -> list[Batch]:
        """Return this rank's micro-batches, cut so that ranks have unequal numbers of labels."""
        rank = self._engine.ranks.rank
        batches = self._batches.read(step, rank)
        if self._plan.config.data.pairs:  # they are ragged already, and must stay whole
            return batches
        if self._plan.config.objective.samples_batches:
            return [_as_samples(batch, step) for batch in batches]
        batching = self._plan.workload.batching
        first_batch = batching.reader(rank) * batching.accumulation
        return [
            _with_padded_ends(batch, step, first_sequence=number * batching.micro_batch_size)
            for number, batch in enumerate(batches, first_batch)
        ]

    def _gradient_differences(
        self,
        result: StepResult,
        gradients: list[Shard],
        expected: RecordedStep,
        expected_gradients: Mapping[str, Tensor],
    ) -> dict[str, float]:
        """Return each component's worse difference: in its norm, or in its clipped vector."""
        ranks = self._engine.ranks
        errors = []
        for shard in gradients:
            expected_values = expected_gradients[shard.name][shard.start :][: len(shard.values)]
            error = shard.values - expected_values.to(shard.values.device)
            errors.append(shard._replace(values=error))
        squares, _ = squared_norms(errors, self._engine.anatomy, ranks.device)
        error_norms = ranks.sum(squares.sum(0)).sqrt().tolist()

        norms = expected.grad_norms
        clipped_norms = expected.clipped_norms
        differences: dict[str, float] = {}
        for name, error_norm in zip(COMPONENTS, error_norms, strict=True):
            if name in norms:
                norm_error = result.grad_norms[name] - norms[name]
                differences[name] = max(
                    _relative(norm_error, norms[name], _NEGLIGIBLE * norms["total"]),
                    _relative(
                        error_norm, clipped_norms[name], _NEGLIGIBLE * clipped_norms["total"]
                    ),
                )
        return differences

    def _update_difference(self, before: RunSource, after: RunSource) -> float:
        """Return the largest error in the update of the weights, or of a kind of router state."""
        engine = self._engine
        weights = [
            shard
            for shard in engine.weights()
            if engine.owns(shard.name) and shard.values.is_floating_point()
        ]
        # By kind, or a large one would hide a small one.
        router_states: dict[str, list[Shard]] = {}
        for shard in saved_buffers(engine.model):
            router_states.setdefault(shard.name.rpartition(".")[2], []).append(shard)
        groups = [weights, *router_states.values()]
        return max(self._update_error(shards, before, after) for shards in groups)

    def _update_error(self, shards: list[Shard], before: RunSource, after: RunSource) -> float:
        """Return how far the shards lie from `after`, relative to their way there from `before`."""
        squares = torch.zeros(3, dtype=torch.float64)
        for shard in shards:
            old = _saved_values(before, shard)
            new = _saved_values(after, shard)
            expected = new.to(shard.values.dtype)  # DeepSpeed rounds frozen weights
            vectors = [shard.values.cpu().float() - expected, new - old, new]
            squares += torch.stack(vectors).double().square().sum(1)
        ranks = self._engine.ranks
        error, update, size = ranks.sum(squares.to(ranks.device)).sqrt().tolist()
        return _relative(error, update, least_size=_NEGLIGIBLE * size / 10)

    def _save_state(self, step: int) -> None:
        plan = self._plan
        path = self._state_path(step)
        Save(path, step, self._engine, plan.config, plan.corpus.tokenizer, {}).finish()

    def _state_path(self, step: int) -> Path:
        return self._scratch / f"state-{step}"

    def _tensors_path(self, step: int) -> Path:
        return self._scratch / f"step-{step}.safetensors"


def _saved_values(source: RunSource, shard: Shard) -> Tensor:
    """Return a checkpoint's values for a shard's elements, in fp32."""
    copy = shard._replace(values=torch.empty(len(shard.values)))
    fill_from(copy, source.decoded(plain_name(shard.name)))
    return copy.values


def _losses(result: StepResult) -> dict[str, float]:
    return {"objective": result.loss, **result.aux}


def _relative(difference: float, size: float, least_size: float) -> float:
    if not math.isfinite(difference):
        return math.inf
    return abs(difference) / max(abs(size), least_size, 1e-30)


def _with_padded_ends(batch: Batch, step: int, first_sequence: int) -> Batch:
    """Turn up to half of each sequence into padding, by its place in the global batch."""
    sequences, length = batch.valid.shape
    places = range(first_sequence, first_sequence + sequences)
    lengths = torch.tensor([length - derive_seed(step, place) % (length // 2) for place in places])
    valid = batch.valid & (torch.arange(length) < lengths[:, None])
    return batch._replace(targets=batch.targets.where(valid, IGNORE), valid=valid)


def _as_samples(batch: Batch, step: int) -> Batch:
    """Let prompts stand in for samples, with made-up advantages, so that all layouts agree."""
    advantages = [derive_seed(step, key) % 201 / 100 - 1 for key in batch.keys.tolist()]
    tokens = (batch.targets != IGNORE).sum(1)
    counts = {"tokens": tokens, "sequences": torch.ones_like(tokens)}
    return batch._replace(answers={"advantages": torch.tensor(advantages), **counts})
