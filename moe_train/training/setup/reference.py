"""The frozen models that a run consults: a teacher, or the model that it starts from."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.checkpoint.catalog import open_trained
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.fields import Precision
from moe_train.config.schema import Config
from moe_train.data.chat.store import ChatStore
from moe_train.data.store import Store
from moe_train.data.tokenizer import vocabulary_size
from moe_train.errors import UserError
from moe_train.loading.frozen_model import frozen_model
from moe_train.loading.saved_model import SavedFiles, SavedModel, SavedRun, open_saved
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import empty_model, own_tensors
from moe_train.models.hf.sizes import first_size, grow_vocabulary
from moe_train.models.initial_weights import with_new_rows
from moe_train.models.rope import longest_sequence
from moe_train.objectives.comparing import Comparing
from moe_train.objectives.objective import Objective
from moe_train.records import LazyTensor
from moe_train.training.attention import choose_attention
from moe_train.training.callbacks.frozen_model import FROZEN_MODEL, SameFrozenModel
from moe_train.training.setup.parent_adapters import continues_adapters, frozen_start

_REFERENCE = "the starting model, which is DPO's reference"


class Grown(SavedModel):
    """A saved model with a row for each of a tokenizer's tokens, as a run from it starts."""

    def __init__(self, saved: SavedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.name, self._saved, self._tokenizer = saved.name, saved, tokenizer
        self._shapes = {name: x.shape for name, x in own_tensors(self.skeleton()).items()}

    def skeleton(self) -> PreTrainedModel:
        model = self._saved.skeleton()
        if vocabulary_size(self._tokenizer) <= model.config.get_text_config().vocab_size:
            return model
        grow_vocabulary(model.config, vocabulary_size(self._tokenizer))
        return empty_model(model.config, trusted=model.is_remote_code()).eval()

    def read(self, name: str) -> Tensor | LazyTensor:
        tensor, shape = self._saved.read(name), self._shapes.get(name)
        return with_new_rows(tensor, shape[0]) if shape else tensor

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._tokenizer

    def identity(self) -> str:
        return self._saved.identity()

    def dtype(self) -> Precision:
        return self._saved.dtype()


def starting_model(config: Config) -> SavedModel:
    model = config.model
    if config.run.init_from:
        return SavedRun(config.run.init_from, model.trust_remote_code)
    revision = model.pinned_revision
    return SavedFiles(str(model.pretrained), revision, model.trust_remote_code)


def attach_frozen(
    objective: Objective,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    device: torch.device,
    earlier: Checkpoint | None = None,
    merged: SavedRun | None = None,
) -> None:
    """To an objective that compares the model with one. Every rank holds all of it.

    Args:
        earlier: a checkpoint of the same run, which knows what it was compared with.
        merged: the run that the model was read from, if that has merged its adapters.
    """
    if not isinstance(objective, Comparing):
        return
    config, objective.trained = objective.config, model
    state = earlier.manifest.state["callbacks"].get(FROZEN_MODEL, {}) if earlier else {}
    trains_only_adapters = objective.is_frozen_without_adapters(model)
    began_adapted = trains_only_adapters and _began_adapted(config, earlier, state)
    if trains_only_adapters and not began_adapted:
        objective.frozen = frozen_model(merged.without_adapters(), device) if merged else None
        return
    teacher, trusted = config.objective.teacher, config.model.trust_remote_code
    if config.model.quantize and not (teacher or began_adapted):
        raise UserError(
            "with model.quantize, DPO's reference must be the same weights with the adapters off: "
            "give a transformers model LoRA alone, with no train.unfreeze, balance.bias_rate or "
            "model.dropout"
        )
    try:
        saved = open_saved(teacher, None, trusted) if teacher else starting_model(config)
        saved = saved.as_it_was(state.get("identity")) if isinstance(saved, SavedRun) else saved
        _check(saved, config)
        objective.shared_tokens = _shared_tokens(saved, tokenizer) if teacher else None
        grown = Grown(saved, tokenizer)
        if began_adapted and isinstance(saved, SavedRun):
            objective.frozen = frozen_start(grown.skeleton(), saved.checkpoint, config, device)
        else:
            objective.frozen = frozen_model(grown, device)
        objective.identity = saved.identity()
        choose_attention(objective.frozen, config, device)
    except UserError as error:
        role = "objective.teacher" if teacher else _REFERENCE
        raise UserError(f"{role}: {error}") from error
    SameFrozenModel(objective.identity).restore(state)


def _began_adapted(config: Config, earlier: Checkpoint | None, state: dict[str, Any]) -> bool:
    """Return whether the run's adapters began as its parent's, and not at zero."""
    if not (config.run.init_from and config.model.quantize):
        return False
    if earlier:  # only such a run has recorded a frozen model
        return bool(state.get("identity"))
    return continues_adapters(config, open_trained(config.run.init_from))


def _check(saved: SavedModel, config: Config) -> None:
    backbone, parts = saved.skeleton().config, config.train.sequence_parallel
    if reason := architecture_of(backbone).not_causal():
        raise UserError(f"{saved.name} cannot serve, since {reason}")
    heads = first_size(backbone.get_text_config(), "num_attention_heads", otherwise=1)
    if heads % parts:
        raise UserError(f"train.sequence_parallel={parts} must also divide its heads ({heads})")


def _shared_tokens(teacher: SavedModel, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the size of the student's vocabulary, if the teacher's goes on beyond it."""
    teachers = teacher.tokenizer()
    if missing := tokenizer.get_vocab().items() - teachers.get_vocab().items():
        token, id_ = min(missing, key=itemgetter(1))
        raise UserError(
            f"{teacher.name} has another tokenizer than this run, in which id {id_} is not "
            f"{token!r}, for one; choose a model with the same or, from scratch, give "
            "data.tokenizer its own"
        )
    size = vocabulary_size(tokenizer)
    return size if size < vocabulary_size(teachers) else None


def check_context(objective: Objective, stores: Iterable[Store]) -> None:
    """Refuse documents that are too long for the frozen model. Each begins at position 0."""
    if not isinstance(objective, Comparing) or objective.frozen is None:
        return
    config, backbone = objective.config, objective.frozen.config
    teacher, limit = config.objective.teacher, longest_sequence(backbone)
    seq_len = max(config.at(step).data.seq_len for step in config.first_steps)
    # Ours takes any length, and the trained model starts with no more practice at this one.
    if not limit or seq_len <= limit or (architecture_of(backbone).is_ours and not teacher):
        return
    if (longest := min(seq_len, max(map(_longest_document, stores)))) > limit:
        role = f"objective.teacher: {teacher}" if teacher else f"{_REFERENCE},"
        raise UserError(
            f"{role} takes at most {limit} tokens, and a document of this run has {longest}; "
            f"set data.seq_len={limit}"
        )


def _longest_document(store: Store) -> int:
    """A conversation's last token is only predicted, and takes no position."""
    return int(np.diff(store.offsets).max(initial=0)) - isinstance(store, ChatStore)
