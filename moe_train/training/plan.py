"""Resolves a request into the plan of a run. Nothing here changes a run's records."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedTokenizerBase

from moe_train.analysis.tasks import Tasks, is_task_file, tasks_of
from moe_train.checkpoint.catalog import newest_intact
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.imposed import FixedSettings, Imposed
from moe_train.config.model import OF_THE_RUN, ModelConfig
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.seams import (
    BALANCE_LOSSES,
    CALLBACKS,
    EXPERTS,
    OBJECTIVES,
    OPTIMIZERS,
    REWARDS,
    ROUTERS,
)
from moe_train.config.size import own_token_flops
from moe_train.config.start import Start
from moe_train.config.tree import differences, flatten
from moe_train.config.workload import Workload
from moe_train.data.corpus import Corpus
from moe_train.data.modality import modality_of
from moe_train.data.store import Store
from moe_train.data.tokenizer import named_tokenizer, vocabulary_size
from moe_train.engines.distributed.ranks import Ranks, local_device
from moe_train.errors import UserError
from moe_train.files import anchored, user_path
from moe_train.loading.architecture import architecture_settings, balance_defaults
from moe_train.loading.files.model_files import ModelFiles
from moe_train.loading.opening import open_pretrained, open_run
from moe_train.loading.pretrained_settings import pretrained_settings
from moe_train.loading.run_source import RunSource
from moe_train.loading.source import ModelSource
from moe_train.loading.starting_point import (
    TrainableModel,
    longest_run_sequence,
    run_tokenizer,
    trainable_model,
)
from moe_train.offload.lender import check_offload
from moe_train.optim.trial import check_optimizer
from moe_train.tracking.trackers import check_trackers
from moe_train.training.batches import make_batch_source
from moe_train.training.data_fit import count_steps, fit_to_data, is_left_to_data, open_corpus
from moe_train.training.expert_selection import select_experts
from moe_train.training.out_of_memory import check_memory
from moe_train.training.paths import pin_paths
from moe_train.training.precision import settle_precision
from moe_train.training.request import Request
from moe_train.training.run_dir.claim import check_folder, check_shared_start, find_unfinished
from moe_train.training.run_dir.resume import check_resumable, open_checked
from moe_train.trust import require_trust

_OF_THE_MODEL = "model.", "data.tokenizer", "data.vocab_size"  # the keys that a checkpoint decides


@dataclass(frozen=True)
class ModelPlan:
    """The half of a plan that needs no data: how the run starts, and with which model."""

    request: Request
    workload: Workload
    source: ModelSource | None  # None for a new run from scratch
    continued_checkpoint: Checkpoint | None  # of a resume or a fork

    @property
    def config(self) -> Config:
        return self.workload.config

    @property
    def start(self) -> Start:
        return self.request.start

    def model_settings(self, config: Config) -> Imposed:
        """Return the keys that the starting model decides for a variant of the run's config."""
        return _model_settings(self.source, self.start, config)

    def tokenizer(self, config: Config) -> PreTrainedTokenizerBase | None:
        """Return the run's tokenizer, or None if the data is to give one."""
        return run_tokenizer(self.source, config, self.start.continues)

    def empty_model(
        self,
        config: Config,
        tokenizer: PreTrainedTokenizerBase | None,
        stores: Collection[Store] = (),
    ) -> TrainableModel:
        """Return the model that a variant of the run's config trains, and its starting weights."""
        return trainable_model(self.source, config, tokenizer, stores, self.start.continues)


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
    ranks.on_first(partial(check_trackers, request.draft.config.log))
    ranks.on_first(partial(check_folder, request.draft.config, request.start))

    model_plan = plan_model(request, partial(open_checked, ranks))
    request.check_effects(model_plan.config)  # some keys' effects depend on the model
    plan = complete_plan(model_plan, ranks)

    _check_ranks_agree(plan, ranks)
    if plan.continued_checkpoint:
        check_resumable(plan.continued_checkpoint, plan.config, plan.corpus, plan.steps)
    return plan


def plan_model(
    request: Request,
    open_checkpoint: Callable[[Path], Checkpoint] = Checkpoint,
    *,
    fetch_weights: bool = True,
) -> ModelPlan:
    """Open what the run starts from, and settle the keys that this decides.

    Args:
        fetch_weights: false if the run is only looked at, so that no hub model is downloaded.
    """
    start = request.start
    draft = request.draft
    checkpoint = None
    if start.kind == "resume":
        checkpoint = newest_intact(RunFolder(start.path), open_checkpoint)
    elif start.kind == "fork":
        checkpoint = open_checkpoint(open_run(start.path).checkpoint.folder)
        if "averaged" in checkpoint.manifest.state:
            raise UserError(
                f"{checkpoint.folder} is an average, and has no optimizer state; start from it "
                "with run.init_from"
            )

    source = _open_start(start, checkpoint, draft.config.model, fetch_weights)
    from_model = _model_settings(source, start, draft.config)
    workload = request.workload(from_model) if from_model.values() else draft.copy()
    if source and source.revision:
        workload.config.model.commit = source.revision
    return ModelPlan(request, workload, source, checkpoint)


def complete_plan(model_plan: ModelPlan, ranks: Ranks | None = None) -> RunPlan:
    """Settle the keys that the device and the data decide. The quick checks come first."""
    ranks = ranks or Ranks(local_device())
    workload = model_plan.workload.copy()
    config = workload.config
    source = model_plan.source
    checkpoint = model_plan.continued_checkpoint
    config.data.require_training_data()
    _import_named_code(config)
    check_optimizer(config.optim, ranks.device)
    _check_offload(config, ranks.device)
    pin_paths(config, model_plan.start, source.checkpoint if source else None)
    if source and source.files and config.model.dtype is None:
        config.model.derive("dtype", source.dtype())
    settle_precision(config, ranks.device)
    workload.deepspeed_settings(on_gpu=ranks.device.type == "cuda")  # which refuses a conflict
    tasks = tasks_of(config.eval)
    if not checkpoint:
        _check_memory_before_data(model_plan, workload, ranks.device)

    corpus = open_corpus(config, model_plan.tokenizer(config), checkpoint)
    workload = fit_to_data(workload, corpus, longest_run_sequence(source, config), checkpoint)
    make_batch_source(workload, corpus.train)  # which refuses too little data for a batch
    if config.train.select_experts:
        config.train.selected_experts = select_experts(config, corpus, ranks, checkpoint)
    return RunPlan(
        request=model_plan.request,
        workload=workload,
        source=source,
        continued_checkpoint=checkpoint,
        corpus=corpus,
        steps=count_steps(config, corpus),
        tasks=tasks,
    )


def _open_start(
    start: Start, checkpoint: Checkpoint | None, model: ModelConfig, fetch_weights: bool
) -> ModelSource | None:
    """Open the run's own checkpoint if it has one, since what it began from may be gone."""
    if checkpoint:
        return RunSource(checkpoint, model.trust_remote_code).with_heads()
    if start.kind == "init":
        return open_run(start.path, model.trust_remote_code, newest_only=True).with_heads()
    if not model.pretrained:
        return None
    pinned = model.model_copy(update={"commit": _commit(model)})
    return open_pretrained(pinned, fetch_weights=fetch_weights)


def _model_settings(source: ModelSource | None, start: Start, config: Config) -> Imposed:
    """Return the keys that the starting model decides, and the defaults that suit it."""
    if source is None:
        if config.model.architecture:
            return architecture_settings(config, _new_vocabulary(config))
        return Imposed(defaults=_own_model_defaults(config))
    if source.checkpoint is None:
        return Imposed(pretrained_settings(source, config))
    if config.model.architecture and not config.is_fine_tune:
        # A run that goes on has its model in its checkpoint, and needs the config's file no more.
        fixed = _checkpoint_settings(source.checkpoint, start, config)
        return Imposed(fixed, balance_defaults(source.outline, config))
    if not config.inherits_model:  # a run from scratch resumes with the sizes that it is given
        return Imposed()
    return Imposed(_checkpoint_settings(source.checkpoint, start, config))


def _own_model_defaults(config: Config) -> dict[str, int | None]:
    """Return what a token costs, if a budget needs it and `data.vocab_size` does not tell."""
    if not (config.size.flops and modality_of(config.data).is_text):
        return {}
    cost = None
    if config.data.tokenizer != "bpe":
        cost = own_token_flops(config.model, _new_vocabulary(config), config.data.seq_len)
    return {"size.token_flops": cost}


def _new_vocabulary(config: Config) -> int:
    tokenizer = named_tokenizer(config.data.tokenizer)
    return config.data.vocab_size if tokenizer is None else vocabulary_size(tokenizer)


def _checkpoint_settings(checkpoint: Checkpoint, start: Start, config: Config) -> FixedSettings:
    """Return the keys that describe a checkpoint's model and tokenizer."""
    earlier = checkpoint.config()
    if start.kind == "init":
        earlier = earlier.at(checkpoint.manifest.step)
    left_to_user = [*OF_THE_RUN]
    if start.kind == "init" and not config.trains_inherited_heads:
        if earlier.model.mtp and not config.model.is_given("mtp"):
            raise UserError(
                f"{start.path} has trained MTP heads, which this run cannot train and would lose. "
                "To keep them, export that run and give the folder as model.pretrained; to drop "
                "them, set model.mtp=0"
            )
        left_to_user.append("model.mtp")
    if given := config.model.pretrained:
        if config.run.init_from and earlier.model.pretrained not in (given, anchored(given)):
            raise UserError("model.pretrained and run.init_from each give the weights; keep one")
        # As given, these may be relative paths. A resume compares them later, made absolute.
        left_to_user += ["model.pretrained", "data.tokenizer", "model.connections.encoder"]
    if config.model.architecture and start.continues:
        left_to_user += ["model.architecture", "data.tokenizer"]
    if earlier.model.pretrained and config.run.init_from and config.data.is_given("tokenizer"):
        left_to_user.append("data.tokenizer")  # which may have tokens added
    return {
        key: (value, f"the checkpoint {checkpoint.folder}")
        for key, value in flatten(earlier.model_dump(mode="json")).items()
        if key.startswith(_OF_THE_MODEL) and key not in left_to_user
    }


def _commit(model: ModelConfig) -> str | None:
    """Return the commit that a hub model's name leads to now. It must be any that is given."""
    commit = ModelFiles(anchored(str(model.pretrained)), model.revision or model.commit).commit()
    if model.commit not in (None, commit):
        now = f"{model.revision or model.commit} is now {commit}" if commit else "is a folder"
        raise UserError(
            f"model.commit is {model.commit}, but {model.pretrained} {now}; set model.commit=null "
            "to take that, or model.revision=null to load that commit from the hub"
        )
    return commit


def _import_named_code(config: Config) -> None:
    """Import all code that the config names. Code in a stored folder needs trust."""
    trusted = config.model.trust_remote_code
    for pool in config.model.moe.pools():
        ROUTERS.load(pool.router, trusted)
    EXPERTS.load(config.model.moe.expert, trusted)
    OBJECTIVES.load(config.objective.name, trusted)
    OPTIMIZERS.load(config.optim.name, trusted)
    for loss in config.balance.extra.values():
        BALANCE_LOSSES.load(loss.name, trusted)
    for callback in config.train.callbacks:
        CALLBACKS.load(callback.name, trusted)
    for reward in filter(None, (config.eval.reward, *config.objective.reward)):
        REWARDS.load(reward, trusted)
    for task in filter(is_task_file, config.eval.tasks):  # lm-eval runs functions that it names
        require_trust(user_path(task), trusted)


def _check_offload(config: Config, device: torch.device) -> None:
    """Refuse what the device cannot offload. A teacher's experts are frozen in any case."""
    offload = config.model.offload
    check_offload(offload, device)
    if offload in ("auto", "none") or device.type != "cuda" or config.objective.uses_frozen_model:
        return
    if not config.model.moe.experts or config.train.trains_in_full("experts"):
        raise UserError(
            f"on a GPU, model.offload={offload} is for frozen experts, and this run has none; "
            "freeze them with train.lora.rank if the model is an MoE, or set model.offload=auto"
        )


def _check_memory_before_data(plan: ModelPlan, workload: Workload, device: torch.device) -> None:
    """Refuse a model that is too large even without a vocabulary, before the slow data."""
    config = workload.config
    if modality_of(config.data).shapes_model or config.train.select_experts:
        return
    if is_left_to_data(workload):
        workload = Workload.of(config, workload.layout, auto_tokens=1)
    data = config.data.model_copy(update={"vocab_size": 1})
    model, _ = plan.empty_model(config.model_copy(update={"data": data}), None)
    check_memory(plan, workload, model, device)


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
