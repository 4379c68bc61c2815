"""Checks that a run may continue a checkpoint, and says what changes if it does."""

import logging
import math
from pathlib import Path

from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.fields import OnResume
from moe_train.config.schema import Config
from moe_train.config.stages import StageConfig
from moe_train.config.tree import differences
from moe_train.config.validation import on_resume
from moe_train.data.corpus import Corpus
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.loading.repair import check_and_repair, check_original_weights
from moe_train.optim.schedules import learning_rate
from moe_train.training.callbacks.evaluation import reason_to_stop
from moe_train.training.data_fit import count_steps

logger = logging.getLogger(__name__)

_NAMES_OF_THE_RUN = ("run.dir", "run.name", "run.fork_from")


def open_checked(ranks: Ranks, path: Path) -> Checkpoint:
    """Open a checkpoint once each rank has compared a part of its files with their checksums."""
    ranks.on_each(lambda: check_and_repair(Checkpoint(path), ranks.rank, ranks.size))
    checkpoint = Checkpoint(path)
    ranks.on_each(lambda: check_original_weights(checkpoint, ranks.rank, ranks.size))
    return checkpoint


def check_resumable(checkpoint: Checkpoint, config: Config, corpus: Corpus, steps: int) -> None:
    """Refuse another model, other training data or another past. Log the other changes."""
    earlier = checkpoint.config()
    step = checkpoint.manifest.step
    changes = _described_changes(earlier, config)
    refused = [change for key, change in changes.items() if on_resume(key) is OnResume.FIXED]
    if not _has_same_training_tokens(checkpoint, config, corpus):
        in_data = [change for key, change in changes.items() if key.startswith("data.")]
        refused += in_data or ["the text in data.train or data.val"]
    earlier_weights = _source_weights(earlier)
    if _source_weights(config)[: len(earlier_weights)] != earlier_weights:
        refused.append("the weights in data.train")
    if _stages_until(step, _with_source_names(earlier, config)) != _stages_until(step, config):
        refused.append(f"the stages up to step {step}")
    if refused:
        differing = ", ".join(dict.fromkeys(refused))
        advice = (
            "To change the batch size, sequence length or data mix from here on, give "
            f"stages=[{{step: {step + 1}, ...}}], with run.fork_from to leave this run as it is"
        )
        if config.objective.samples_batches:  # which has no stages
            advice = "To go on from its weights with other settings, use run.init_from"
        raise UserError(
            f"cannot go on from {checkpoint.folder}, since these differ: {differing}. "
            f"Restore them, or choose another run.dir. {advice}"
        )
    if steps < step:
        raise UserError(
            f"{checkpoint.folder} is already past the budget of {steps} steps; raise train.steps, "
            "or branch from an earlier checkpoint with run.fork_from"
        )
    if changes:
        logger.info("resuming with changed settings: %s", ", ".join(changes.values()))


def why_finished(checkpoint: Checkpoint, config: Config, steps: int) -> str | None:
    """Say why no step is left after the checkpoint, or return None if one is."""
    if checkpoint.manifest.step == steps:
        return f"all {steps:,} steps are done"
    return reason_to_stop(checkpoint.manifest.state["callbacks"]["evaluation"], config)


def planned_steps(checkpoint: Checkpoint, config: Config, corpus: Corpus) -> int:
    """Return how many steps the run was to take when it saved the checkpoint."""
    return count_steps(_with_source_names(checkpoint.config(), config), corpus)


def report_learning_rate(
    checkpoint: Checkpoint, earlier_steps: int, config: Config, steps: int
) -> None:
    """Say so if the next step's learning rate is not what the checkpoint's schedule gives it."""
    step = checkpoint.manifest.step + 1
    before = learning_rate(checkpoint.config().optim, min(step, earlier_steps), earlier_steps)
    now = learning_rate(config.optim, step, steps)
    if math.isclose(now, before, rel_tol=0.01):
        return
    level, verb = (logging.WARNING, "rises") if now > before else (logging.INFO, "falls")
    message = "the learning rate %s from %.3g to %.3g at step %d, on the schedule for %d steps"
    logger.log(level, message, verb, before, now, step, steps)


def _described_changes(earlier: Config, config: Config) -> dict[str, str]:
    """Describe each changed key. Sources with other names count as one change, shown by path."""
    before = earlier.model_dump(mode="json")
    after = config.model_dump(mode="json")
    for part in ("train", "val"):
        if set(before["data"][part] or ()) == set(after["data"][part] or ()):
            continue
        for data in (before["data"], after["data"]):
            sources = (data[part] or {}).items()
            data[part] = [f"{name}: {' '.join(source['path'])}" for name, source in sources] or None
    return {
        key: f"{key} ({old} -> {new})"
        for key, (old, new) in differences(before, after).items()
        if key not in _NAMES_OF_THE_RUN
    }


def _has_same_training_tokens(checkpoint: Checkpoint, config: Config, corpus: Corpus) -> bool:
    """Compare the sources by their places. Further ones may follow, if they wait for a stage."""
    state = checkpoint.manifest.state
    if state["sources"] is None:  # the checkpoint has only one hash, of all the data
        return bool(corpus.fingerprint() == state["corpus"])
    kept = len(state["sources"])
    hashes = [store.info.sha256 for store in corpus.train.values()]
    added_weights = _source_weights(config)[kept:]
    return hashes[:kept] == state["sources"] and all(weight == 0 for weight in added_weights)


def _source_weights(config: Config) -> list[float | None]:
    return [source.weight for source in config.data.train.values()]


def _stages_until(step: int, config: Config) -> list[StageConfig]:
    return [stage for stage in config.stages if stage.step <= step]


def _with_source_names(earlier: Config, config: Config) -> Config:
    """Return the earlier config, with each training source named as the one now in its place."""
    names = dict(zip(earlier.data.train, config.data.train, strict=False))
    renamed = earlier.model_copy(deep=True)
    renamed.data.train = {names.get(old, old): source for old, source in earlier.data.train.items()}
    for stage in renamed.stages:
        if stage.weights:
            stage.weights = {names.get(old, old): weight for old, weight in stage.weights.items()}
    return renamed
