"""A run from start to end: prepares its parts, trains, and reports."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moe_train.checkpoint.catalog import set_aside_later
from moe_train.config.job import Job
from moe_train.data.corpus import prepare_corpus
from moe_train.data.sampler import Sampler
from moe_train.data.sources import anchor_paths
from moe_train.data.tokenizer import boundary_ids, vocabulary_size
from moe_train.engines.factory import describe_engine, start_engine
from moe_train.engines.host import tune_process
from moe_train.engines.ranks import join_ranks, local_device
from moe_train.models.building import backbone_config, empty_model, initialize
from moe_train.models.components import count_parameters
from moe_train.tracking.console import Console
from moe_train.tracking.metrics_log import MetricsLog
from moe_train.tracking.mlflow_link import feeding_mlflow
from moe_train.tracking.notices import showing_notices
from moe_train.tracking.provenance import provenance
from moe_train.training.claim import claim_folder, record_start
from moe_train.training.optimizers import make_optimizer
from moe_train.training.precision import best_precision
from moe_train.training.resuming import check_resumable, find_checkpoint
from moe_train.training.schedules import total_steps
from moe_train.training.session import Session
from moe_train.training.summaries import print_end, print_mlflow, print_start
from moe_train.training.trainer import Trainer


class RunResult(NamedTuple):
    dir: Path
    step: int
    metrics: dict[str, float]  # of the last step


def run_job(job: Job) -> RunResult:
    with ExitStack() as held:
        held.enter_context(showing_notices())
        trainer = _prepare(job, held)
        session = trainer.session
        with ExitStack() as tracking:
            if session.config.log.mlflow and session.engine.ranks.is_first:
                tracking.enter_context(feeding_mlflow(session.folder))
            if trainer.step < session.steps:
                trainer.run()
                print_end(trainer)
            else:
                session.console.line("done", "nothing is left to train; raise the budget for more")
        if session.config.log.mlflow:
            print_mlflow(session)
    return RunResult(session.folder.path, trainer.step, session.latest)


def _prepare(job: Job, held: ExitStack) -> Trainer:
    """Everything that a user may have got wrong is checked before the model is built."""
    config, batching, device = job.config, job.batching, local_device()
    tune_process()
    if config.train.precision == "auto":
        config.train.precision = best_precision(device)
    deepspeed = job.deepspeed and job.deepspeed.resolve(config, batching, device.type == "cuda")
    anchor_paths(config.data)
    corpus = prepare_corpus(config.data)  # before the ranks join, so that none times out waiting
    sampler = Sampler(corpus.train, config.data, batching, config.run.seed)
    steps = total_steps(config, sampler.rows)
    tokenizer = corpus.tokenizer
    backbone = backbone_config(config, vocabulary_size(tokenizer), boundary_ids(tokenizer))

    ranks = held.enter_context(join_ranks(need_group=deepspeed is not None))
    folder = ranks.on_first(lambda: claim_folder(config, job.name, steps, held))
    config.run.dir = str(folder.path)
    if checkpoint := find_checkpoint(folder, ranks):
        check_resumable(checkpoint, config, corpus, steps)
    step = checkpoint.manifest.step if checkpoint else 0

    model = empty_model(backbone, config.train.activation_checkpointing)
    parameters, engine_name = count_parameters(model), describe_engine(deepspeed, ranks)
    engine = start_engine(model, partial(make_optimizer, config.optim), deepspeed, ranks)
    if checkpoint:
        checkpoint.restore_weights(engine)
        checkpoint.restore_optimizer(engine)
    else:
        initialize(engine.weights(), config)
        engine.publish_weights()

    def begin() -> None:
        facts = {"engine": engine_name, "ranks": str(ranks.size), **provenance()}
        record_start(folder, config, facts, deepspeed, resumed=step > 0)
        set_aside_later(folder, step)

    ranks.on_first(begin)
    metrics_log = MetricsLog(folder.metrics, step) if ranks.is_first else None
    console = Console(quiet=not ranks.is_first)
    session = Session(
        config, batching, steps, folder, corpus, sampler, engine, console, metrics_log
    )
    trainer = Trainer(session)
    if checkpoint:
        trainer.restore(step, checkpoint.manifest.state)
    print_start(session, engine_name, parameters, step)
    return trainer
