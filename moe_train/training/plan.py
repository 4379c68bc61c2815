"""Resolves a request into the plan of a run. Nothing here writes to a run folder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch

from moe_train.analysis.tasks import Tasks, tasks_of
from moe_train.checkpoint.catalog import newest_intact, open_newest, open_trained
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.loader import FixedSettings
from moe_train.config.model import ModelConfig
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.start import Start
from moe_train.config.tree import differences, flatten
from moe_train.config.workload import Workload
from moe_train.data.corpus import Corpus
from moe_train.data.modality import modality_of
from moe_train.engines.distributed.ranks import Ranks, local_device
from moe_train.errors import UserError
from moe_train.files import anchored
from moe_train.loading.files.model_files import ModelFiles
from moe_train.optim.trial import check_optimizer
from moe_train.training.batches import make_batch_source
from moe_train.training.data_fit import count_steps, fit_to_data, is_left_to_data, open_corpus
from moe_train.training.expert_selection import select_experts
from moe_train.training.memory import check_memory
from moe_train.training.paths import pin_paths
from moe_train.training.precision import settle_precision
from moe_train.training.request import Request
from moe_train.training.run_dir.claim import check_folder, check_shared_start, find_unfinished
from moe_train.training.run_dir.resume import check_resumable, open_checked
from moe_train.training.setup.named_code import load_named_code
from moe_train.training.setup.origin import ForkFrom, FromCheckpoint, InitFrom, Origin
from moe_train.training.setup.pretrained_origin import open_pretrained


@dataclass(frozen=True)
class ModelPlan:
    """The half of a plan that needs no data: how the run starts, and with which model."""

    request: Request
    workload: Workload
    source: Origin
    checkpoint: Checkpoint | None  # that a resume or a fork continues

    @property
    def config(self) -> Config:
        return self.workload.config

    @property
    def start(self) -> Start:
        return self.request.start

    def model_settings(self, config: Config) -> FixedSettings:
        """Return the keys that the starting model decides for a variant of the run's config."""
        return self.source.settings(config)


@dataclass(frozen=True)
class RunPlan(ModelPlan):
    """All that is decided about a run before it starts. Nothing changes its config afterwards."""

    corpus: Corpus
    steps: int
    tasks: Tasks | None

    @property
    def folder(self) -> RunFolder:
        """The run folder. A new run without `run.dir` has none until it has claimed one."""
        assert self.config.run.dir
        return RunFolder(Path(self.config.run.dir))

    def in_folder(self, folder: RunFolder) -> Self:
        """Return the same plan with that run folder."""
        workload = self.workload.copy()
        workload.config.run.dir = str(folder.path)
        return replace(self, workload=workload)


def resolve(request: Request, ranks: Ranks | None = None) -> RunPlan:
    """Settle and check everything about a run. Every rank calls it, and gets the same plan."""
    ranks = ranks or Ranks(local_device())
    if unfinished := ranks.on_first(partial(find_unfinished, request)):
        request = request.with_overrides(f"run.dir={unfinished.path}")
    check_shared_start(request.start, ranks)
    ranks.on_first(partial(check_folder, request.draft.config, request.start))

    model_plan = plan_model(request, partial(open_checked, ranks))
    request.check_effects(model_plan.config)  # some keys' effects depend on the model
    plan = complete_plan(model_plan, ranks)

    _check_ranks_agree(plan, ranks)
    if plan.checkpoint:
        check_resumable(plan.checkpoint, plan.config, plan.corpus, plan.steps)
    return plan


def plan_model(
    request: Request, open_checkpoint: Callable[[Path], Checkpoint] = Checkpoint
) -> ModelPlan:
    """Open what the run starts from, and settle the keys that this decides."""
    start = request.start
    draft = request.draft
    checkpoint = None
    if start.kind == "resume":
        checkpoint = newest_intact(RunFolder(start.path), open_checkpoint)
    elif start.kind == "fork":
        checkpoint = open_checkpoint(open_trained(start.path).folder)

    source, commit = _open_source(start, checkpoint, draft.config)
    from_model = source.settings(draft.config)
    workload = request.workload(from_model) if from_model else draft.copy()
    if commit:
        workload.config.model.commit = commit
    return ModelPlan(request, workload, source, checkpoint)


def complete_plan(model_plan: ModelPlan, ranks: Ranks | None = None) -> RunPlan:
    """Settle the keys that the device and the data decide. The quick checks come first."""
    ranks = ranks or Ranks(local_device())
    workload = model_plan.workload.copy()
    config = workload.config
    source = model_plan.source
    checkpoint = model_plan.checkpoint
    config.data.require_training_data()
    load_named_code(config)
    check_optimizer(config.optim, ranks.device)
    pin_paths(config, model_plan.start, checkpoint or source.weights_from)
    if config.model.dtype is None:
        config.model.derive("dtype", source.dtype())
    settle_precision(config, ranks.device)
    workload.deepspeed_settings(on_gpu=ranks.device.type == "cuda")  # which refuses a conflict
    tasks = tasks_of(config.eval)
    if not checkpoint:
        _check_memory_before_data(workload, source, ranks.device)

    corpus = open_corpus(config, source.tokenizer(config), checkpoint)
    workload = fit_to_data(workload, corpus, source.longest_sequence(config), checkpoint)
    make_batch_source(workload, corpus.train)  # which refuses too little data for a batch
    if config.train.select_experts:
        config.train.selected_experts = select_experts(config, corpus, ranks, checkpoint)
    return RunPlan(
        request=model_plan.request,
        workload=workload,
        source=source,
        checkpoint=checkpoint,
        corpus=corpus,
        steps=count_steps(config, corpus),
        tasks=tasks,
    )


def _open_source(
    start: Start, checkpoint: Checkpoint | None, config: Config
) -> tuple[Origin, str | None]:
    if start.kind == "init":
        return InitFrom(open_newest(start.path)), None
    if checkpoint and start.kind == "fork":
        return ForkFrom(checkpoint), None
    if checkpoint and (config.is_fine_tune or config.run.fork_from):
        return FromCheckpoint(checkpoint), None
    if not config.model.pretrained:
        return Origin(), None
    model, commit = config.model, _commit(config.model)
    return open_pretrained(model.model_copy(update={"revision": commit or model.revision})), commit


def _commit(model: ModelConfig) -> str | None:
    commit = ModelFiles(anchored(str(model.pretrained)), model.revision or model.commit).commit()
    if model.commit not in (None, commit):
        now = f"{model.revision or model.commit} is now {commit}" if commit else "is a folder"
        raise UserError(
            f"model.commit is {model.commit}, but {model.pretrained} {now}; set model.commit=null "
            "to take that, or model.revision=null to load that commit from the hub"
        )
    return commit


def _check_memory_before_data(workload: Workload, source: Origin, device: torch.device) -> None:
    """Refuse a model that is too large even without a vocabulary, before the slow data."""
    config = workload.config
    if modality_of(config.data).shapes_model or config.train.select_experts:
        return
    if is_left_to_data(workload):
        workload = Workload.of(config, workload.layout, auto_tokens=1)
    data = config.data.model_copy(update={"vocab_size": 1})
    model = source.model(config.model_copy(update={"data": data}), None)
    check_memory(workload, model, device)


def _check_ranks_agree(plan: RunPlan, ranks: Ranks) -> None:
    """Refuse nodes that differ in their arguments, their files or their builtin corpus."""
    settings = flatten(plan.config.model_dump(mode="json"))
    facts = {key: value for key, value in settings.items() if not key.endswith(".path")}
    facts["the tokens of the data"] = plan.corpus.fingerprint()
    first, *others = ranks.on_each(lambda: facts)
    for rank, other in enumerate(others, 1):
        if keys := differences(first, other):
            raise UserError(
                f"ranks 0 and {rank} differ in {', '.join(keys)}; "
                "give every node the same arguments and files"
            )
