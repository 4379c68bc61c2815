"""The frozen models that a run consults: a teacher, or the model that it starts from."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.checkpoint.frozen_model import frozen_model
from moe_train.checkpoint.reader import Checkpoint
from moe_train.checkpoint.saved_model import SavedFiles, SavedModel, SavedRun, open_saved
from moe_train.config.schema import Config
from moe_train.errors import UserError
from moe_train.models.architectures import architecture_of
from moe_train.models.hf.sizes import first_size
from moe_train.objectives.comparing import Comparing
from moe_train.objectives.objective import Objective
from moe_train.training.callbacks.frozen_model import FROZEN_MODEL, SameFrozenModel
from moe_train.training.setup.attention import choose_attention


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
    if objective.is_frozen_without_adapters(model):
        objective.frozen = frozen_model(merged.without_adapters(), device) if merged else None
        return
    teacher, trusted = config.objective.teacher, config.model.trust_remote_code
    if config.model.quantize and not teacher:
        raise UserError(
            "with model.quantize, DPO's reference must be the same weights with the adapters off: "
            "give a transformers model LoRA alone, with no train.unfreeze, balance.bias_rate or "
            "model.dropout"
        )
    state = earlier.manifest.state["callbacks"].get(FROZEN_MODEL, {}) if earlier else {}
    try:
        saved = open_saved(teacher, None, trusted) if teacher else starting_model(config)
        saved = saved.as_it_was(state.get("identity")) if isinstance(saved, SavedRun) else saved
        _check(saved, tokenizer, config)
        objective.frozen, objective.identity = frozen_model(saved, device), saved.identity()
        choose_attention(objective.frozen, config, device)
    except UserError as error:
        role = "objective.teacher" if teacher else "the starting model, which is DPO's reference"
        raise UserError(f"{role}: {error}") from error
    SameFrozenModel(objective.identity).restore(state)


def _check(saved: SavedModel, tokenizer: PreTrainedTokenizerBase, config: Config) -> None:
    backbone, ours, theirs = (
        saved.skeleton().config,
        tokenizer.get_vocab(),
        saved.tokenizer().get_vocab(),
    )
    text, parts = backbone.get_text_config(), config.train.sequence_parallel
    if reason := architecture_of(backbone).not_causal():
        raise UserError(f"{saved.name} cannot serve, since {reason}")
    if odd := sorted(ours.items() ^ theirs.items()):
        raise UserError(
            f"{saved.name} has another tokenizer than this run, in which {odd[0][0]!r} differs, "
            "for one; choose a model with the same or, from scratch, give data.tokenizer its own"
        )
    length = max(config.at(step).data.seq_len for step in config.first_steps)
    if length > (longest := first_size(text, "max_position_embeddings", otherwise=length)):
        raise UserError(f"{saved.name} takes at most {longest} tokens, and this run has {length}")
    if (heads := first_size(text, "num_attention_heads", otherwise=1)) % parts:
        raise UserError(f"train.sequence_parallel={parts} must also divide its heads ({heads})")
