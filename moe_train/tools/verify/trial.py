"""The steps of a trial: recorded on one process, then repeated on a layout from its states."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from moe_train.checkpoint.reader import Checkpoint
from moe_train.checkpoint.writer import Save
from moe_train.diagnostics.gradients import squared_norms
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import TrainingError
from moe_train.loading.materialization import fill_engine
from moe_train.loading.run_source import RunSource
from moe_train.models.components import COMPONENTS
from moe_train.models.initial_weights import fill_from, plain_name, saved_buffers
from moe_train.records import IGNORE, Batch, Shard, StepResult
from moe_train.seeds import derive_seed
from moe_train.tools.verify.replay import Routes
from moe_train.tools.verify.report import FP32, SIXTEEN_BIT, StepDifference
from moe_train.training.batches import CorpusBatches
from moe_train.training.build import build_parts
from moe_train.training.kernels import tuned_engine
from moe_train.training.plan import RunPlan
from moe_train.training.precision import LossScale, precision_at
from moe_train.training.step import probe_documents, run_step, step_settings
from moe_train_kernels.quantization import is_quantized

_LOSS_SCALE = 1024.0  # low enough that no fp16 step of a trial overflows
# Values smaller than this share of their surroundings are mostly rounding.
_NEGLIGIBLE = 1e-3


class Recorded(NamedTuple):
    losses: dict[str, float]
    grad_norms: dict[str, float]
    clipped_norms: dict[str, float]


class Trial:
    """`scratch` holds the one process's state before each step, and its gradients and routes."""

    def __init__(self, plan: RunPlan, ranks: Ranks, scratch: Path) -> None:
        self._plan = plan
        self._scratch = scratch
        self._parts = build_parts(plan, ranks.device)
        self._batches = CorpusBatches(plan.workload, plan.corpus.train)
        self._engine = tuned_engine(self._parts.model, plan.workload, ranks)

    def record(self, steps: int) -> list[Recorded]:
        engine, config, recorded = self._engine, self._plan.config, []
        fill_engine(engine, self._parts.weights, config)
        tokenizer = self._plan.corpus.tokenizer

        def save(step: int) -> None:
            Save(self._state(step), step, engine, config, tokenizer, {}).finish()

        save(0)
        for step in range(1, steps + 1):
            routes = Routes(engine.model)
            result, gradients = self._step(step, routes)
            if not result.applied:
                raise TrainingError(f"step {step} is not finite even on one process")
            tensors = {shard.name: shard.values for shard in gradients}
            save_file(tensors | routes.recorded, self._tensors(step))
            save(step)
            recorded.append(Recorded(_losses(result), result.grad_norms, result.clipped_norms))
        return recorded

    def compare(self, recorded: list[Recorded]) -> list[StepDifference]:
        return [self._compare(step, expected) for step, expected in enumerate(recorded, 1)]

    def _compare(self, step: int, expected: Recorded) -> StepDifference:
        engine, ranks = self._engine, self._engine.ranks
        before, tensors = Checkpoint(self._state(step - 1)), load_file(self._tensors(step))
        fill_engine(engine, RunSource(before), self._plan.config)
        before.restore_optimizer(engine)
        routes = Routes(engine.model, tensors)
        result, gradients = self._step(step, routes)
        gaps = [gap for own in ranks.on_each(routes.gaps) for gap in own]
        losses = [
            _relative(value - expected.losses[name], expected.losses[name], 1 / _NEGLIGIBLE)
            for name, value in _losses(result).items()
        ]
        return StepDifference(
            step=step,
            loss=max(losses),
            gradients=self._gradient_differences(result, gradients, expected, tensors),
            update=self._update_difference(before, Checkpoint(self._state(step))),
            flipped=len(gaps),
            widest_gap=max(gaps, default=0.0),
            tolerance=FP32 if self._plan.config.train.precision == "fp32" else SIXTEEN_BIT,
        )

    def _step(self, step: int, routes: Routes) -> tuple[StepResult, list[Shard]]:
        """The result, and copies of the clipped gradients that this rank owns."""
        engine, batching = self._engine, self._plan.workload.batching
        objective, gradients = self._parts.objective, []

        def copy(clipped: list[Shard]) -> None:
            for shard in clipped:
                if engine.owns(shard.name):
                    values = shard.values.float() / engine.gradient_scale
                    gradients.append(shard._replace(values=values))

        batches = self._batches.read(step, engine.ranks.rank)
        first = (
            batching.reader(engine.ranks.rank) * batching.accumulation * batching.micro_batch_size
        )
        rows = range(first, batching.rows, batching.micro_batch_size)
        if not self._plan.config.data.pairs:  # which are ragged already, and must stay whole
            batches = [_ragged(batch, step, row) for batch, row in zip(batches, rows, strict=False)]
        probe_documents(engine, precision_at(self._plan.config.train, step))
        steps, scale = max(step, self._plan.steps), LossScale(_LOSS_SCALE)
        engine.restore_gradient_scale(_LOSS_SCALE)
        settings = step_settings(self._plan.config, step, steps, engine, scale)
        with routes.watching(), objective.at(step, steps):
            return run_step(engine, objective, batches, settings, copy), gradients

    def _gradient_differences(
        self, result: StepResult, ours: list[Shard], expected: Recorded, theirs: dict[str, Tensor]
    ) -> dict[str, float]:
        """The larger of two: of the norm before clipping, and of the whole clipped vector."""
        for name, _, start, values in ours:
            values -= theirs[name][start : start + len(values)].to(values.device)
        ranks = self._engine.ranks
        squares, _ = squared_norms(ours, self._engine.anatomy, ranks.device)
        errors = dict(zip(COMPONENTS, ranks.sum(squares.sum(0)).sqrt().tolist(), strict=True))
        _, raw, clipped = expected
        return {
            name: max(
                _relative(result.grad_norms[name] - raw[name], raw[name], raw["total"]),
                _relative(errors[name], clipped[name], clipped["total"]),
            )
            for name in COMPONENTS
            if name in raw
        }

    def _update_difference(self, before: Checkpoint, after: Checkpoint) -> float:
        engine = self._engine
        weights = [
            s for s in engine.weights() if engine.owns(s.name) and not is_quantized(s.values)
        ]
        controllers: dict[str, list[Shard]] = {}  # by kind, or a large one would hide a small one
        for shard in saved_buffers(engine.model):
            controllers.setdefault(shard.name.rpartition(".")[2], []).append(shard)
        sources = RunSource(before), RunSource(after)
        differences = []
        for shards in (weights, *controllers.values()):
            squares = torch.zeros(3, dtype=torch.float64)
            for shard in shards:
                old, new = (shard._replace(values=torch.empty(len(shard.values))) for _ in range(2))
                for copy, source in zip((old, new), sources, strict=True):
                    fill_from(copy, source.tensor(plain_name(shard.name)))
                expected = new.values.to(shard.values.dtype)  # DeepSpeed rounds frozen weights
                parts = shard.values.cpu().float() - expected, new.values - old.values, new.values
                squares += torch.stack(parts).double().square().sum(1)
            error, update, size = engine.ranks.sum(squares.to(engine.ranks.device)).sqrt().tolist()
            differences.append(_relative(error, update, size / 10))
        return max(differences)

    def _state(self, step: int) -> Path:
        return self._scratch / f"state-{step}"

    def _tensors(self, step: int) -> Path:
        return self._scratch / f"step-{step}.safetensors"


def _losses(result: StepResult) -> dict[str, float]:
    return {"objective": result.loss, **result.aux}


def _relative(difference: float, size: float, surroundings: float) -> float:
    if not math.isfinite(difference):
        return math.inf
    return abs(difference) / max(abs(size), _NEGLIGIBLE * surroundings, 1e-30)


def _ragged(batch: Batch, step: int, first_row: int) -> Batch:
    """Turn the end of each row into padding, so that ranks have unequal numbers of labels."""
    rows, length = batch.valid.shape
    kept = [length - derive_seed(step, first_row + row) % (length // 2) for row in range(rows)]
    valid = batch.valid & (torch.arange(length) < torch.tensor(kept)[:, None])
    return batch._replace(targets=batch.targets.where(valid, IGNORE), valid=valid)
