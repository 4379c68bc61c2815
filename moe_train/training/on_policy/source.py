"""Batches of the model's own completions. One batch serves `objective.updates` steps in a row."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from moe_train.config.batching import Batching
from moe_train.config.run_folder import RunFolder
from moe_train.config.workload import Workload
from moe_train.data.packing import Row
from moe_train.data.sampler import Sampler
from moe_train.data.store import Store
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.models.generation import Sampling
from moe_train.models.moe.auxiliary import Balancer
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.objectives.objective import Objective
from moe_train.objectives.on_policy import OnPolicy
from moe_train.records import Batch
from moe_train.sampling.rewards.weighted import WeightedReward
from moe_train.sampling.rows import PromptRow
from moe_train.sampling.texts import Completed, complete
from moe_train.seeds import derive_seed
from moe_train.tracking.answers import write_answers
from moe_train.tracking.status import Rollback
from moe_train.training.batch_source import BatchFailure, BatchSource
from moe_train.training.callbacks.callback import Run
from moe_train.training.on_policy import grading
from moe_train.training.on_policy.prompts import PromptStore, prompt_stores
from moe_train.training.on_policy.rollouts import (
    Rollout,
    Rollouts,
    advantages_of,
    as_tensors,
    from_tensors,
    idle_batch,
    in_batches,
)

_SAVED_GROUPS = 4  # of each logged batch, in the run's folder


class SampledBatches(BatchSource):
    """Each rank samples, scores and trains on its own share of a batch's prompts."""

    def __init__(self, workload: Workload, stores: Mapping[str, Store]) -> None:
        config = workload.config
        self._config = config
        self._settings = config.objective
        self._positions = workload.micro_batch_tokens
        self._own_prompts = config.train.batch_size // workload.batching.ranks
        prompts = sum(store.info.documents for store in stores.values())
        if prompts < config.train.batch_size:
            raise UserError(
                f"the data has {prompts} prompt(s) to train on, and one step takes "
                f"train.batch_size={config.train.batch_size}; add prompts, or lower that"
            )
        # Its steps are the batches.
        batching = Batching(1, config.train.batch_size, 1)
        self._sampler = Sampler(stores, config.data, batching, config.data_seed)
        self._reward = None
        if self._settings.reward:
            self._reward = WeightedReward(
                self._settings.reward, self._settings.reward_weights, config.model.trust_remote_code
            )
            for store in prompt_stores(stores):
                self._reward.check(store.empty_attempts())
        self._rollouts: Rollouts = {}  # this rank's, until their last update
        self._metrics: dict[str, float] = {}  # of all ranks' samples
        self._learns_from_all: bool | None = None

    def micro_batches(self, run: Run) -> list[Batch]:
        ranks = _ranks_of(run)
        is_first_update = (run.step - 1) % self._settings.updates == 0
        if is_first_update:
            self._sample(run, ranks)
        needed = self._rollouts if self._needs_all(run) else _with_advantage(self._rollouts)
        batches = list(in_batches(needed, self._positions, not is_first_update))
        batches += [idle_batch() for _ in range(max(1, ranks.max(len(batches))) - len(batches))]
        # Those that are left out still count in the loss's denominator.
        for number in self._rollouts.keys() - needed.keys():
            batches[0].answers["tokens"][0] += self._rollouts[number].completion_tokens
            batches[0].answers["sequences"][0] += 1
        return batches

    def after_step(self, run: Run, objective: Objective) -> dict[str, float]:
        assert isinstance(objective, OnPolicy)
        update = 1 + (run.step - 1) % self._settings.updates
        if update == self._settings.updates:
            self._rollouts = {}
        elif update == 1:
            self._keep_logprobs(objective.scored)
        objective.scored.clear()
        return self._metrics

    def sequences(self, step: int) -> list[Row]:
        return [self._sampler.row(draw) for draw in self._sampler.draws(self._batch_of(step))]

    def places(self, first_step: int, last_step: int) -> list[tuple[int, int]]:
        return self._sampler.places(self._batch_of(first_step), self._batch_of(last_step))

    def skip(self, rollback: Rollback) -> None:
        """Skip them in later batches. A batch that the checkpoint is amid has its last updates."""
        self._sampler.skip(rollback.rows, self._batch_of(rollback.to_step))

    def epochs(self, steps: int) -> float:
        return self._sampler.draws(self._batch_of(steps)).stop / self._sampler.rows

    def state(self) -> dict[str, Any]:
        return {"metrics": self._metrics}

    def restore(self, state: dict[str, Any]) -> None:
        self._metrics = state["metrics"]

    def tensors(self, run: Run) -> dict[str, Tensor]:
        """Return all ranks' rollouts, if updates on them are to come. Their weights are gone."""
        parts = _ranks_of(run).on_each(partial(as_tensors, self._rollouts))
        return dict(chain.from_iterable(part.items() for part in parts))

    def restore_tensors(self, run: Run, tensors: Mapping[str, Tensor]) -> None:
        self._rollouts = from_tensors(tensors, self._own_numbers(run)) if tensors else {}

    def _batch_of(self, step: int) -> int:
        """Return the number of a step's batch. Both count from 1."""
        return -(-step // self._settings.updates)

    def _own_numbers(self, run: Run) -> range:
        count = self._own_prompts * self._settings.samples
        return range(run.rank * count, (run.rank + 1) * count)

    def _sample(self, run: Run, ranks: Ranks) -> None:
        """Replace the rollouts and the metrics with those of the step's prompts."""
        try:
            graded = grading.joined(ranks.on_each(partial(self._sample_own_share, run)))
        except BatchFailure:
            self._rollouts = {}  # or the checkpoint would hold those of the ranks that succeeded
            raise
        self._metrics = graded.metrics() | (graded.reward_metrics() if self._reward else {})
        if any(map(run.is_logged, range(run.step, run.step + self._settings.updates))):
            path = RunFolder(run.dir).sample_file(run.step)
            ranks.on_first(partial(write_answers, path, chain(*graded.groups[:_SAVED_GROUPS])))

    def _sample_own_share(self, run: Run) -> grading.Graded:
        """Replace this rank's rollouts, and return what the other ranks must know of them."""
        rollouts = []
        completed = []
        for group in self._completed(run):
            rollouts += [Rollout.of(group.row.ids, each) for each in group.completions]
            # The sampler's routes take six times the memory of a rollout's.
            bare = [each._replace(routes=None) for each in group.completions]
            completed.append(group._replace(completions=bare))
        try:
            graded = grading.grade(completed, self._reward, run.step - 1, run.steps)
        except UserError as error:
            raise BatchFailure(str(error)) from error

        rewards = ([answer.reward for answer in group] for group in graded.groups)
        advantages = (advantages_of(group, self._settings.scale_rewards) for group in rewards)
        for rollout, advantage in zip(rollouts, chain(*advantages), strict=True):
            rollout.advantage.fill_(advantage)
        self._rollouts = dict(zip(self._own_numbers(run), rollouts, strict=True))
        return graded

    def _completed(self, run: Run) -> Iterator[Completed]:
        settings = self._settings
        with run.model() as model:
            sampling = Sampling(
                settings.max_new_tokens,
                run.device,
                temperature=settings.temperature,
                top_p=1.0,
                seed=derive_seed(self._config.run.seed, "samples", self._batch_of(run.step)),
                logprobs=True,
                routes=bool(moe_layers(model)),
            )
            rows = self._prompts(run)
            yield from complete(
                model, run.tokenizer, rows, sampling, samples=settings.samples, ranks=run.lockstep
            )

    def _prompts(self, run: Run) -> list[PromptRow]:
        """Return this rank's prompts, each numbered by its place in the global batch."""
        first = run.rank * self._own_prompts
        prompts = []
        for place, (store, number) in enumerate(self.sequences(run.step)):
            if first <= place < first + self._own_prompts:
                assert isinstance(store, PromptStore)
                prompts.append(store.prompt(number)._replace(number=place))
        return prompts

    def _needs_all(self, run: Run) -> bool:
        """Return whether a sample without an advantage changes the step all the same."""
        if self._learns_from_all is None:
            with run.model() as model:
                balances = Balancer(moe_layers(model), self._config.balance).has_effect
            self._learns_from_all = balances or bool(self._settings.kl) or not self._reward
        return self._learns_from_all

    def _keep_logprobs(self, scored: list[tuple[Tensor, Tensor]]) -> None:
        for keys, logprobs in scored:
            for number, row in zip(keys.tolist(), logprobs.cpu(), strict=True):
                rollout = self._rollouts[number]
                rollout.old_logprobs.copy_(row[rollout.scored])


def _with_advantage(rollouts: Rollouts) -> Rollouts:
    return {number: rollout for number, rollout in rollouts.items() if rollout.advantage}


def _ranks_of(run: Run) -> Ranks:
    return Ranks(run.device, run.rank, run.ranks)
