"""Runs a model and then its MTP heads on a packed batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from moe_train.errors import first_line
from moe_train.models.mtp.heads import heads_of, refusal
from moe_train.models.readout import body_inputs, hidden_states
from moe_train.records import IGNORE, Batch


class Prediction(NamedTuple):
    """What one head, or the model itself, has to say at each position."""

    hidden: Tensor  # [R, L, d], for the output matrix
    targets: Tensor  # [R, L]


def predictions(model: PreTrainedModel, batch: Batch) -> list[Prediction]:
    """Return the model's own prediction, and then that of each head that it has."""
    heads = heads_of(model)
    if heads is None:
        return [Prediction(hidden_states(model, batch), batch.targets)]
    decoder = model.get_decoder()
    with _input_of(decoder.hyper_connection_mixer if heads.has_streams else None) as streams:
        found = [Prediction(hidden_states(model, batch), batch.targets)]
    inputs = body_inputs(model, batch)
    shape = inputs.pop("input_ids").shape  # one sequence, for some kernels
    previous = (streams[0] if streams else found[0].hidden).view(*shape, -1)
    for depth, (ids, targets) in enumerate(tokens_ahead(batch, heads.counts.total)):
        embedded = _embed(model, ids.view(shape))
        try:
            previous = heads.advance(depth, decoder, embedded, previous, inputs)
        except (TypeError, AttributeError, KeyError) as error:  # a block that needs its own model
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise refusal(model, f"transformers cannot run them ({cause})") from error
        found.append(Prediction(previous.view(*targets.shape, -1), targets))
    return found


def tokens_ahead(batch: Batch, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each head's input ids and targets [R, L]: those of the one before, a position on.

    Where that would leave the document, the id stays and there is no target. No earlier position
    sees those last ones.
    """
    ids, targets, positions, valid = batch[:4]
    columns = slice(None)
    if part := batch.part:  # the next tokens may be another rank's
        ids, targets, valid = part.whole(torch.stack([ids, targets, valid.long()], 2)).unbind(2)
        positions = part.positions
        columns = part.columns
    goes_on = pad((positions.diff() == 1) & valid[:, 1:].bool(), (0, 1), value=False)
    for _ in range(count):
        ids = ids.roll(-1, 1).where(goes_on, ids)
        targets = targets.roll(-1, 1).where(goes_on, IGNORE)
        yield ids[:, columns].contiguous(), targets[:, columns].contiguous()


def _embed(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """Return the tokens' embeddings. A head takes them before any norm that the table has."""
    embedding = model.get_input_embeddings()
    with _input_of(getattr(embedding, "embed_norm", None)) as before_norm:
        embedded: Tensor = embedding(ids)
    return before_norm[0] if before_norm else embedded


@contextmanager
def _input_of(module: nn.Module | None) -> Iterator[list[Tensor]]:
    """Collect the first argument of each call of a module, if there is such a module."""
    seen: list[Tensor] = []
    if module is None:
        yield seen
        return
    with module.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        yield seen
