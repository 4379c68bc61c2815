"""Gives an objective the frozen model that it compares with: a teacher, or its own start.

A run pins that model when it starts, and every resume and evaluation is held to the pin.
"""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.checkpoint.manifest import DamagedCheckpoint, read_manifest
from moe_train.checkpoint.reader import Checkpoint
from moe_train.checkpoint.tensor_files import UnreadableFile
from moe_train.config.schema import Config
from moe_train.config.tree import differences
from moe_train.data.cache import digest
from moe_train.data.chat.store import ChatStore
from moe_train.data.store import Store
from moe_train.data.tokenizer import vocabulary_size
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.files import is_hub_id
from moe_train.loading.materialization import materialize
from moe_train.loading.opening import open_run, open_source
from moe_train.loading.placement import Placement
from moe_train.loading.run_source import checkpoint_identity
from moe_train.loading.source import ModelSource
from moe_train.loading.starting_point import reopen_start
from moe_train.loading.views import with_vocabulary_of
from moe_train.models.architectures import architecture_of
from moe_train.models.hf.sizes import first_size
from moe_train.models.rope import longest_sequence
from moe_train.objectives.comparing import Comparing, Pin
from moe_train.objectives.objective import Objective
from moe_train.training.attention import choose_attention
from moe_train.training.callbacks.callback import Callback

logger = logging.getLogger(__name__)

REFERENCE = "frozen model"  # the name of the pin among the callbacks' states in a checkpoint

_STARTING_MODEL = "the starting model, which is the run's reference"
_ONLY_ADAPTERS = "train.unfreeze, balance.bias_rate or model.dropout"
_WITHOUT_EFFECT = "transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype"


class PinRecord(Callback):
    """Saves the pin with each checkpoint."""

    def __init__(self, pin: Callable[[], Pin]) -> None:
        self._pin = pin

    def state(self) -> dict[str, Any]:
        return self._pin()._asdict()

    def restore(self, state: dict[str, Any]) -> None:
        """Do nothing, since `attach_reference` has held the model to the stored pin."""


def attach_reference(
    objective: Objective,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    ranks: Ranks,
    earlier: Checkpoint | None = None,
) -> None:
    """Give an objective that compares the model with another what it needs for that.

    Every rank calls it.

    Args:
        earlier: a checkpoint of the same run, which has the pin.
    """
    if not isinstance(objective, Comparing):
        return
    config = objective.config
    teacher = config.objective.teacher
    state = earlier.manifest.state["callbacks"].get(REFERENCE) if earlier else None
    pinned = Pin(**state) if state else None
    objective.trained = model
    if not objective.needs_reference or _rewinds_adapters(objective, model, pinned):
        return
    try:
        source = _open_or_advise(config, tokenizer, pinned)
        objective.pin = _pin_of(source, is_first_start=pinned is None)
        if pinned:
            _check_unchanged(source, pinned, objective.pin())
        _check_suitable(source, config)
        objective.shared_tokens = _shared_tokens(source, tokenizer) if teacher else None
        grown = with_vocabulary_of(source, tokenizer)
        placement = Placement(ranks.device, config.model.offload, ranks=ranks)
        objective.frozen = materialize(grown, placement=placement)
        choose_attention(objective.frozen, config, ranks.device)
    except UserError as error:
        role = "objective.teacher" if teacher else _STARTING_MODEL
        raise UserError(f"{role}: {error}") from error


def _rewinds_adapters(objective: Comparing, model: PreTrainedModel, pinned: Pin | None) -> bool:
    """Return whether the reference is the trained model itself, with its adapters as they began.

    A run keeps the kind of reference that it started with, whatever its settings have become.
    """
    config = objective.config
    is_possible = objective.rewinds_adapters(config, model.config)
    if pinned is None:
        if config.model.quantize and not (is_possible or config.objective.teacher):
            raise UserError(
                "with model.quantize, the reference must be the same weights with the adapters "
                f"as they began: give a transformers model LoRA alone, with no {_ONLY_ADAPTERS}"
            )
        return is_possible
    if pinned.identity is None and not is_possible:
        raise UserError(
            "this run's reference is its own model with the adapters as they began, which "
            f"{_ONLY_ADAPTERS} would change; leave that as it was, or start a new run from this "
            "one with run.init_from"
        )
    return pinned.identity is None


def _open_or_advise(
    config: Config, tokenizer: PreTrainedTokenizerBase, pinned: Pin | None
) -> ModelSource:
    """Open the frozen model. A run that has begun cannot be given another in its place."""
    try:
        return _open_pinned(config, tokenizer, pinned)
    except UserError as error:
        if pinned is None:
            raise
        raise UserError(
            f"{error}. This run is bound to that model: restore it, or start a new run from this "
            "one with run.init_from"
        ) from error


def _open_pinned(
    config: Config, tokenizer: PreTrainedTokenizerBase, pinned: Pin | None
) -> ModelSource:
    """Open the frozen model as it was pinned, though a branch or a run may have gone on since."""
    trusted = config.model.trust_remote_code
    if teacher := config.objective.teacher:
        revision = pinned.revision if pinned and is_hub_id(teacher) else None
        source = open_source(teacher, revision, trusted)
    else:
        source = reopen_start(config, tokenizer)
    if not (pinned and source.checkpoint) or source.identity() == pinned.identity:
        return source
    for folder in source.checkpoint.folder.parent.glob("step-*"):
        try:
            if checkpoint_identity(read_manifest(folder)) == pinned.identity:
                return open_run(folder, trusted)
        except DamagedCheckpoint as damage:
            logger.warning("%s; trying another", damage)
    return source


def _pin_of(source: ModelSource, is_first_start: bool) -> Callable[[], Pin]:
    """Return what gives a model's pin. A thread reads any files whose checksums are not known."""
    source.check()
    stated = source.stated_settings().items()
    settings = {key: digest(value) for key, value in stated if key not in _WITHOUT_EFFECT}
    identify = source.deferred_identity()
    if is_first_start:
        identify = partial(_identity_or_unknown, identify)
    thread = ThreadPoolExecutor(1, "moe-train-pin")
    identity = thread.submit(identify)
    thread.shutdown(wait=False)
    revision = source.revision
    return lambda: Pin(identity.result(), settings, revision)


def _identity_or_unknown(identify: Callable[[], str]) -> str:
    """Return the identity, or one that no model has. An error would cost the first checkpoint."""
    try:
        return identify()
    except UnreadableFile as error:
        logger.warning(
            "the frozen model's checksum cannot be taken (%s). The run goes on and saves, but once "
            "it has stopped, only run.init_from can continue it",
            error,
        )
        return "unknown"


def _check_unchanged(source: ModelSource, pinned: Pin, found: Pin) -> None:
    remedy = "than when this run began; restore them, or start a new run from this one with"
    if found.identity != pinned.identity:
        raise UserError(f"{source.name} has other weights {remedy} run.init_from")
    if pinned.settings and (keys := differences(pinned.settings, found.settings or {})):
        changed = ", ".join(keys)
        raise UserError(f"{source.name} has other settings ({changed}) {remedy} run.init_from")


def _check_suitable(source: ModelSource, config: Config) -> None:
    if reason := architecture_of(source.config).not_causal():
        raise UserError(f"{source.name} cannot serve, since {reason}")
    heads = first_size(source.config.get_text_config(), "num_attention_heads", otherwise=1)
    parts = config.train.sequence_parallel
    if heads % parts:
        raise UserError(f"train.sequence_parallel={parts} must also divide its heads ({heads})")


def _shared_tokens(teacher: ModelSource, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the size of the student's vocabulary, if the teacher's goes on beyond it."""
    teacher_tokenizer = teacher.tokenizer()
    if missing := tokenizer.get_vocab().items() - teacher_tokenizer.get_vocab().items():
        token, id_ = min(missing, key=itemgetter(1))
        raise UserError(
            f"{teacher.name} has another tokenizer than this run, in which id {id_} is not "
            f"{token!r}, for one; choose a model with the same or, from scratch, give "
            "data.tokenizer its own"
        )
    size = vocabulary_size(tokenizer)
    return size if size < vocabulary_size(teacher_tokenizer) else None


def check_context(objective: Objective, stores: Iterable[Store]) -> None:
    """Refuse documents that are too long for the frozen model. Each begins at position 0."""
    if not isinstance(objective, Comparing) or objective.frozen is None:
        return
    config = objective.config
    teacher = config.objective.teacher
    backbone = objective.frozen.config
    limit = longest_sequence(backbone)
    seq_len = max(config.sequence_lengths)
    # Ours takes any length, and the trained model starts with no more practice at this one.
    if not limit or seq_len <= limit or (architecture_of(backbone).is_ours and not teacher):
        return
    written = config.objective.max_new_tokens - 1 if config.objective.samples_batches else 0
    longest = min(seq_len, max(map(_longest_document, stores)) + written)
    if longest > limit:
        role = f"objective.teacher: {teacher}" if teacher else f"{_STARTING_MODEL},"
        raise UserError(
            f"{role} takes at most {limit} tokens, and a document of this run has {longest}; "
            + ("lower objective.max_new_tokens" if written else f"set data.seq_len={limit}")
        )


def _longest_document(store: Store) -> int:
    """Return its positions. A conversation's last token is only predicted, and takes none."""
    return int(np.diff(store.offsets).max(initial=0)) - isinstance(store, ChatStore)
