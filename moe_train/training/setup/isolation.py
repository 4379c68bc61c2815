"""Finds out whether a model lets packed documents see each other."""

import logging
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.data.packing import as_batch
from moe_train.models.readout import hidden_states, logit_scale
from moe_train.records import Batch
from moe_train.training.session import Session

logger = logging.getLogger(__name__)


def warn_of_leaks(session: Session) -> None:
    """Attention follows positions that restart. A recurrence or a convolution may not."""
    ids, positions = torch.tensor([[1, 2, 3, 4], [5, 6, 3, 4]]), torch.tensor([[0, 1, 0, 1]] * 2)
    batch = as_batch({"input_ids": ids, "position_ids": positions})
    hidden = session.observe(partial(_hidden_states, session.engine.model), batch).float()
    first, second = (hidden[0] - hidden[1]).view(2, -1).norm(dim=1)
    rounding = 1e-4 if session.config.train.precision == "fp32" else 2e-2
    if second > rounding * first:
        logger.warning(
            "%s lets a document see those before it in its row, as plain concatenation does",
            type(session.engine.model).__name__,
        )


def _hidden_states(model: PreTrainedModel, batch: Batch) -> Tensor:
    """It reads the output matrix as a loss does, outside its module.

    ZeRO-3 records a run's first pass, and fails on one of the same modules that reads more weights.
    """
    hidden = hidden_states(model, batch)
    if logit_scale(model) is not None:
        _ = model.get_output_embeddings().weight
    return hidden
