"""`moe_train.routes`: the experts that each token of a text really takes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from moe_train.arguments import type_checked
from moe_train.config.fields import OffloadChoice, Precision
from moe_train.config.schema import Config
from moe_train.data.modality import modality_of
from moe_train.errors import UserError
from moe_train.inference.loaded_source import AnyModel, open_model
from moe_train.inference.options import check_unicode
from moe_train.inference.runner import running
from moe_train.inference.settings import settings_for, with_plain_loss
from moe_train.inference.steering import Ablations, Biases, Steering
from moe_train.loading.source import ModelSource
from moe_train.models.readout import body_of
from moe_train.models.rope import longest_sequence
from moe_train.models.route_reader import RouteReader
from moe_train.models.transformer.embedding import embedder_for
from moe_train.objectives.factory import make_objective
from moe_train.objectives.writer import Writer


class Routes(NamedTuple):
    """The routes of T tokens, on the CPU. K is the number of slots in the widest layer."""

    input_ids: Tensor  # [T]
    indices: Tensor  # [T, MoE layers, K], with -1 in an empty slot
    weights: Tensor  # [T, MoE layers, K] in fp32, with 0 there
    layers: list[int]  # the MoE layers' numbers, by which `steering` knows them


@type_checked
def routes(
    model: AnyModel,
    text: str | Sequence[int] | Tensor,
    *,
    experts_per_token: int | None = None,
    ablate: Ablations | None = None,
    steer: Biases | None = None,
    revision: str | None = None,
    dtype: Precision | None = None,
    offload: OffloadChoice = "auto",
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Routes:
    """Return the experts that each token of a text takes in each MoE layer, and their weights.

    Args:
        model: a run, a checkpoint, a transformers or peft folder, a hub id at `revision`, or a
            loaded model.
        text: tokenised as a prompt is, or else the token ids [T] themselves.
        experts_per_token: as for `steering`, and so are `ablate` and `steer`.
        dtype: what to compute in. By default a run's own precision, or else the fastest that
            suits the model.
        offload: where the weights live, as `model.offload` says for a run.
        tokenizer: that of a loaded model, unless it is from `load_model`.
    """
    steering = Steering(experts_per_token, ablate, steer)
    source = open_model(model, revision, tokenizer)
    if embedder := embedder_for(source.config):
        raise UserError(f"routes follows a text, and {source.name} takes {embedder.argument}")
    config = with_plain_loss(settings_for(source, dtype, offload))
    given_ids = _ids_of(source, config, text) if isinstance(text, str) else text
    input_ids = _checked_ids(source, given_ids)
    steering.check(source)
    with running(source, config, packed=False) as runner, steering.applied(runner.model):
        reader = RouteReader(runner.model)
        batch = input_ids[None].to(runner.device)
        forward = partial(body_of(runner.model), input_ids=batch, use_cache=False)
        with runner.computing():
            _, choices = reader.read(forward)
    return Routes(input_ids, choices.indices.cpu(), choices.weights.cpu(), list(reader.layers))


def _ids_of(source: ModelSource, config: Config, text: str) -> list[int]:
    check_unicode(text, "the text")
    objective = make_objective(config, source.config)
    if isinstance(objective, Writer):
        return objective.ids_of(source.tokenizer(), text)
    if not modality_of(config.data).is_text:
        raise UserError(f"{source.name} has no way to spell a text; give its token ids")
    return Writer().ids_of(source.tokenizer(), text)


def _checked_ids(source: ModelSource, given: Sequence[int] | Tensor) -> Tensor:
    ids = torch.as_tensor(given).cpu()
    if ids.ndim != 1 or not len(ids) or ids.is_floating_point():
        raise UserError("routes takes one text, or its token ids as one or more whole numbers [T]")
    vocab_size = source.config.get_text_config().vocab_size
    if not 0 <= ids.min() <= ids.max() < vocab_size:
        raise UserError(f"the token ids of {source.name} go from 0 to {vocab_size - 1}")
    longest = longest_sequence(source.config)
    if longest and len(ids) > longest:
        raise UserError(f"the text has {len(ids)} tokens, but the model takes at most {longest}")
    return ids.long()
