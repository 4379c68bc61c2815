"""A run from start to end: prepares its parts, trains, and reports."""

import signal
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moe_train.checkpoint.catalog import set_aside_later
from moe_train.checkpoint.reading import Checkpoint
from moe_train.config.job import Job
from moe_train.engines.factory import start_engine
from moe_train.engines.host import tune_process
from moe_train.engines.ranks import Ranks, join_ranks
from moe_train.engines.watchdog import Watchdog
from moe_train.models.building import empty_model, initialize
from moe_train.models.components import count_parameters
from moe_train.tracking.console import Console
from moe_train.tracking.metrics_log import MetricsLog
from moe_train.tracking.mlflow_link import feeding_mlflow
from moe_train.tracking.notices import showing_notices
from moe_train.tracking.provenance import provenance
from moe_train.training.claim import check_shared, claim_folder, record_start
from moe_train.training.inputs import Inputs, check_agreement, prepare_inputs
from moe_train.training.optimizers import make_optimizer
from moe_train.training.resuming import check_resumable, find_checkpoint
from moe_train.training.session import Session
from moe_train.training.signals import exception_for
from moe_train.training.summaries import print_end, print_mlflow, print_start
from moe_train.training.trainer import Trainer


class RunResult(NamedTuple):
    dir: Path
    step: int
    metrics: dict[str, float]  # each one's last value


def run_job(job: Job, origin: Checkpoint | None) -> RunResult:
    """`origin` is the checkpoint of `run.init_from`."""
    config = job.config
    tune_process(config.train.deterministic)
    with ExitStack() as held:
        held.enter_context(showing_notices())
        inputs = prepare_inputs(job, origin)  # before the ranks join, so that none times out
        ranks = held.enter_context(join_ranks(job.layout, config.run.timeout))
        # The watchdog stops first, since waiting for MLflow is no stall.
        with (
            ExitStack() as tracking,
            Watchdog(ranks.rank, ranks.size, config.run.timeout) as watchdog,
        ):
            trainer = _start(job, inputs, origin, ranks, watchdog, held)
            session = trainer.session
            if config.log.mlflow and ranks.is_first:
                tracking.enter_context(feeding_mlflow(session.folder))
            _train(trainer)
        if config.log.mlflow:
            print_mlflow(session)
    return RunResult(session.folder.path, trainer.step, session.latest)


def _train(trainer: Trainer) -> None:
    console = trainer.session.console
    if trainer.finished:
        reason = trainer.session.stop_reason or "the budget is spent"
        console.line("done", f"nothing is left to train: {reason}")
    elif number := trainer.run():
        name = signal.Signals(number).name
        console.line("stop", f"{trainer.step}  saved after {name}; the same command resumes")
        trainer.session.engine.ranks.max(0)  # a launcher kills the rest once one rank has left
        raise exception_for(number)
    else:
        print_end(trainer)


def _start(
    job: Job,
    inputs: Inputs,
    origin: Checkpoint | None,
    ranks: Ranks,
    watchdog: Watchdog,
    held: ExitStack,
) -> Trainer:
    config, (corpus, sampler, steps, backbone) = job.config, inputs
    check_agreement(config, corpus, ranks)
    folder = ranks.on_first(lambda: claim_folder(config, job.name, steps, held))
    ranks.on_each(lambda: check_shared(folder))
    config.run.dir = str(folder.path)
    if checkpoint := find_checkpoint(folder, ranks):
        check_resumable(checkpoint, config, corpus, steps)
    step = checkpoint.manifest.step if checkpoint else 0

    watchdog.beat()
    model = empty_model(backbone, config.train.activation_checkpointing)
    parameters, engine_name = count_parameters(model), job.layout.describe(config)
    engine = start_engine(model, partial(make_optimizer, config.optim), job, ranks)
    if source := checkpoint or origin:
        source.restore_weights(engine)
    else:
        initialize(engine.weights(), config)
        engine.publish_weights()
    if checkpoint:
        checkpoint.restore_optimizer(engine)

    def begin() -> None:
        facts = {"engine": engine_name, "ranks": str(ranks.size), **provenance()}
        deepspeed = job.deepspeed_settings(ranks.device.type == "cuda")
        record_start(folder, config, facts, deepspeed, resumed=step > 0)
        set_aside_later(folder, step)

    ranks.on_first(begin)
    session = Session(
        config=config,
        batching=job.batching,
        steps=steps,
        folder=folder,
        corpus=corpus,
        sampler=sampler,
        engine=engine,
        watchdog=watchdog,
        console=Console(quiet=not ranks.is_first),
        metrics_log=MetricsLog(folder.metrics, step) if ranks.is_first else None,
    )
    trainer = Trainer(session)
    if checkpoint:
        trainer.restore(step, checkpoint.manifest.state)
    print_start(session, engine_name, parameters, step)
    return trainer
