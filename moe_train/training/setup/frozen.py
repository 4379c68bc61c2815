"""The frozen models that a run consults: a teacher, or the model that it starts from."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.checkpoint.frozen_model import frozen_model
from moe_train.checkpoint.saved_model import SavedFiles, SavedModel, SavedRun, open_saved
from moe_train.config.schema import Config
from moe_train.errors import UserError
from moe_train.models.architectures import architecture_of
from moe_train.models.hf.sizes import first_size
from moe_train.objectives.comparing import Comparing
from moe_train.objectives.objective import Objective
from moe_train.training.setup.attention import choose_attention


def starting_model(config: Config) -> SavedModel:
    model = config.model
    if config.run.init_from:
        return SavedRun(config.run.init_from, model.trust_remote_code)
    revision = model.commit or model.revision
    return SavedFiles(str(model.pretrained), revision, model.trust_remote_code)


def attach_frozen(
    objective: Objective,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    device: torch.device,
) -> None:
    """To an objective that compares the model with one. Every rank holds all of it."""
    if not isinstance(objective, Comparing):
        return
    config, objective.trained = objective.config, model
    if not objective.needs_frozen(model):
        return
    teacher, trusted = config.objective.teacher, config.model.trust_remote_code
    try:
        saved = open_saved(teacher, None, trusted) if teacher else starting_model(config)
        _check(saved, tokenizer, config)
        frozen = frozen_model(saved, device)
        choose_attention(frozen, config, device)
    except UserError as error:
        role = "objective.teacher" if teacher else "the starting model, which is DPO's reference"
        raise UserError(f"{role}: {error}") from error
    objective.frozen, objective.identity = frozen, saved.identity()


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
    if (heads := first_size(text, "num_attention_heads", otherwise=1)) % parts:
        raise UserError(f"train.sequence_parallel={parts} must also divide its heads ({heads})")
