"""A run from start to end: prepares its parts, trains, and reports."""

import logging
import signal
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moe_train.checkpoint.catalog import checkpoint_path, set_aside_later
from moe_train.checkpoint.original import replace_original
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.workload import Workload
from moe_train.engines.distributed.host import tune_allocator, tune_process
from moe_train.engines.distributed.ranks import Ranks, join_ranks
from moe_train.engines.distributed.watchdog import Watchdog
from moe_train.errors import UserError, first_line
from moe_train.models.counts import count_parameters, count_trainable, flops_per_token
from moe_train.models.initial_weights import initialize
from moe_train.optim.schedules import total_steps
from moe_train.tracking.console import Console
from moe_train.tracking.mlflow_link import feeding_mlflow, how_to_open
from moe_train.tracking.notices import showing_notices
from moe_train.tracking.provenance import provenance
from moe_train.tracking.status import Outcome, Status
from moe_train.training.attention import check_split
from moe_train.training.batches import make_batch_source
from moe_train.training.callbacks.callback import Callback
from moe_train.training.data_fit import rows_in
from moe_train.training.kernels import choose_kernels, tuned_engine
from moe_train.training.out_of_memory import advising_on_memory
from moe_train.training.precision import precision_at
from moe_train.training.run_dir.claim import check_shared, claim_folder
from moe_train.training.run_dir.fork import begin_fork
from moe_train.training.run_dir.record import forget_after, record_start
from moe_train.training.run_dir.resume import (
    check_resumable,
    find_checkpoint,
    open_checked,
    warn_of_the_learning_rate,
    why_finished,
)
from moe_train.training.setup.inputs import Inputs, check_agreement, prepare_inputs
from moe_train.training.setup.loading import with_progress
from moe_train.training.setup.micro_batch import fit_micro_batch
from moe_train.training.setup.origin import FromCheckpoint, Origin
from moe_train.training.signals import exception_for
from moe_train.training.step import probe_documents
from moe_train.training.summaries import print_end, print_start
from moe_train.training.trainer import Trainer

logger = logging.getLogger(__name__)


class RunResult(NamedTuple):
    dir: Path
    step: int
    metrics: dict[str, float]  # each one's last value


def run_job(
    workload: Workload, origin: Origin, callbacks: Mapping[str, Callback] = {}
) -> RunResult:
    config = workload.config
    tune_process(workload)
    with ExitStack() as held:
        held.enter_context(showing_notices())
        # Before the ranks join, so that none times out.
        inputs = prepare_inputs(workload, origin, may_resume=True)
        workload = inputs.workload
        tune_allocator(workload)
        ranks = held.enter_context(join_ranks(workload.layout, config.run.timeout))
        # The watchdog stops first, since waiting for MLflow is no stall.
        with ExitStack() as tracking, Watchdog(ranks.rank, ranks.size, config.run.timeout) as dog:
            folder, checkpoint = _open_folder(workload, origin, inputs, ranks, held)
            console = Console(quiet=not ranks.is_first)

            def track() -> None:
                if config.log.mlflow and ranks.is_first:
                    tracking.enter_context(feeding_mlflow(folder, config))

            if checkpoint and (reason := why_finished(checkpoint, config, inputs.steps)):
                console.line("done", f"nothing is left to train: {reason}")
                status = Status.of(folder) if ranks.is_first else None
                if status and status.outcome != "finished":
                    early = reason if checkpoint.manifest.step < inputs.steps else None
                    _conclude(folder, config, console, status, "finished", early)
                track()  # MLflow may have missed some of it
                result = RunResult(folder.path, checkpoint.manifest.step, checkpoint.metrics())
            else:
                workload = fit_micro_batch(workload, inputs.model, ranks)
                held.enter_context(advising_on_memory(workload))
                source = FromCheckpoint(checkpoint) if checkpoint else origin
                ranks.on_first(partial(replace_original, folder.original, source.keep_original))
                trainer = _start(
                    workload, inputs, ranks, folder, checkpoint, dog, console, callbacks
                )
                track()
                result = _train(trainer)
        if config.log.mlflow:
            console.text("See the run in MLflow", f"  {how_to_open(folder)}")
    return result


def _open_folder(
    workload: Workload, origin: Origin, inputs: Inputs, ranks: Ranks, held: ExitStack
) -> tuple[RunFolder, Checkpoint | None]:
    config = workload.config
    check_agreement(config, inputs.corpus, ranks)
    if parent := origin.continued:  # before a folder is made for it
        check_resumable(open_checked(ranks, parent.folder), config, inputs.corpus, inputs.steps)
    folder = ranks.on_first(lambda: claim_folder(config, workload.name, held))
    ranks.on_each(lambda: check_shared(folder))
    config.run.dir = str(folder.path)
    if checkpoint := find_checkpoint(folder, ranks):
        check_resumable(checkpoint, config, inputs.corpus, inputs.steps)
    elif parent:
        ranks.on_first(partial(begin_fork, folder, parent, str(config.run.fork_from)))
        checkpoint = Checkpoint(checkpoint_path(folder, parent.manifest.step))
    elif inputs.needs_checkpoint:
        raise UserError("an earlier run of this config is in use; give this one a run.dir")
    return folder, checkpoint


def _train(trainer: Trainer) -> RunResult:
    status = trainer.status if trainer.ranks.is_first else None
    conclude = partial(_conclude, trainer.folder, trainer.workload.config, trainer.console, status)
    try:
        number = trainer.train()
    except Exception as error:
        conclude("failed", first_line(error) or type(error).__name__)
        raise
    if number:
        name = signal.Signals(number).name
        trainer.run.print("stop", f"saved after {name}; the same command resumes")
        conclude("stopped", name)
        trainer.ranks.max(0)  # a launcher kills the rest once one rank has left
        raise exception_for(number)
    print_end(trainer)
    conclude("finished", trainer.stop_reason if trainer.step < trainer.steps else None)
    return RunResult(trainer.folder.path, trainer.step, trainer.metrics)


def _conclude(
    folder: RunFolder,
    config: Config,
    console: Console,
    status: Status | None,
    outcome: Outcome,
    reason: str | None,
) -> None:
    """On the rank that has the status. Whatever goes wrong must not hide how the run ended."""
    if status is None:
        return
    status.outcome, status.reason = outcome, reason
    try:
        status.save(folder)
        if config.log.report:
            from moe_train.analysis.report.writer import report

            console.text("Report", f"  {report(folder.path)}")
    except Exception as error:  # noqa: BLE001
        logger.warning(
            "cannot write the run's report, which `moe-train report` tries again: %r", error
        )


def _start(
    workload: Workload,
    inputs: Inputs,
    ranks: Ranks,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    watchdog: Watchdog,
    console: Console,
    callbacks: Mapping[str, Callback],
) -> Trainer:
    config, (corpus, _, steps, model, weights, *_) = workload.config, inputs
    step = checkpoint.manifest.step if checkpoint else 0
    watchdog.beat()
    kernels, engine_name = (
        choose_kernels(workload, model, ranks.device),
        workload.layout.describe(config),
    )
    parameters, trainable = count_parameters(model), count_trainable(model)
    lengths = [stage.config.data.seq_len for stage in workload.stages().values()]
    flops = {length: flops_per_token(model, length) for length in lengths}
    engine = tuned_engine(model, workload, ranks)
    if not checkpoint:
        shards = with_progress(engine.weights(), watchdog.beat)
        ranks.on_each(lambda: initialize(model, shards, config, weights))
        engine.publish_weights()

    def begin() -> Status | None:
        facts = {"engine": engine_name, "ranks": str(ranks.size), **provenance()}
        deepspeed = workload.deepspeed_settings(ranks.device.type == "cuda")
        record_start(folder, config, step if checkpoint else None, facts, deepspeed)
        set_aside_later(folder, step)
        return Status.of(folder)

    earlier = ranks.on_first(begin)
    if ranks.is_first:
        forget_after(folder, step if checkpoint else None)
    trainer = Trainer(
        workload=workload,
        steps=steps,
        folder=folder,
        corpus=corpus,
        tasks=inputs.tasks,
        probed=inputs.probed,
        flops_per_token=flops,
        rollbacks=earlier.rollbacks if earlier else [],
        engine=engine,
        objective=inputs.objective,
        batches=make_batch_source(workload, corpus.train),
        callbacks={**inputs.callbacks, **callbacks},
        console=console,
        watchdog=watchdog,
    )
    if checkpoint:
        trainer.restore(checkpoint)
        then = checkpoint.config()
        planned = total_steps(then, rows_in(corpus, then))
        warn_of_the_learning_rate(checkpoint, config, steps, planned)
        if step == planned or (earlier and earlier.outcome == "finished"):
            trainer.keep_checkpoint(step)
    probe_documents(engine, precision_at(config.train, max(1, step)))
    check_split(engine.model, config)  # by what the probe has found
    print_start(trainer, kernels, parameters, trainable)
    return trainer
