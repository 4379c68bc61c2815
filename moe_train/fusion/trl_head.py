"""Computes the log-probabilities of TRL's trainers on our op, for a fused model on a CPU.

They never call the output layer or the model's loss, but a chunked function of their own. On a GPU
that has a Triton kernel, and stays.
"""

import functools
import inspect
import logging
import sys
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.patching import attach
from moe_train_kernels import native
from moe_train_kernels.log_probs import TokenScores, linear_log_probs
from moe_train_kernels.precision import product_dtype

logger = logging.getLogger(__name__)

_CALLER = "trl.trainer.utils"
_FUNCTION = "_ChunkedLogProbFunction"
_ARGUMENTS = [
    *("ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs", "support_ids", "score_ids"),
]
_OPTIONAL_RESULTS = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs"

_fused_models: WeakSet[PreTrainedModel] = WeakSet()


def fuse_trl_head(model: PreTrainedModel) -> None:
    """Have TRL, if it has been imported, use our op for this model. Other models keep its own."""
    _fused_models.add(model)
    caller = sys.modules.get(_CALLER)
    theirs: Any = getattr(caller, _FUNCTION, None)
    if caller is None or isinstance(theirs, _LogProbs):
        return
    if theirs is None or list(inspect.signature(theirs.forward).parameters) != _ARGUMENTS:
        _warn_once("this version of TRL computes it in a way that we do not know")
        return
    attach(caller, **{_FUNCTION: _LogProbs(theirs)})


class _LogProbs:
    """Stands in for TRL's autograd function, and hands it every call that is not for us."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs
        self._signature = inspect.signature(theirs.forward)

    def apply(self, *arguments: Any) -> Any:
        bound = self._signature.bind(None, *arguments)
        bound.apply_defaults()
        given = bound.arguments
        hidden, weight, outputs = given["hidden"], given["weight"], given["outputs"]
        like = hidden.new_empty(0, dtype=product_dtype(hidden))
        if not (_is_fused(weight) and native.serves(like, weight, dtypes=native.PRODUCT_DTYPES)):
            return self._theirs.apply(*arguments)
        extras = "bias", "final_logit_softcapping", "support_ids", "score_ids"
        unknown = [name for name in extras if given[name] is not None]
        if unknown := [*unknown, *sorted(set(outputs) - set(TokenScores._fields))]:
            _warn_once(f"ours has no {unknown[0]}")
            return self._theirs.apply(*arguments)
        scale = given["logit_scale"] / given["temperature"]
        scores = linear_log_probs(hidden, weight, given["targets"], scale)
        asked = {name: getattr(scores, name) for name in outputs}
        return scores.log_probs, *map(asked.get, _OPTIONAL_RESULTS)


def _is_fused(weight: Tensor) -> bool:
    heads: list[nn.Module | None] = [model.get_output_embeddings() for model in _fused_models]
    return any(getattr(head, "weight", None) is weight for head in heads)


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("fuse leaves TRL's own loss: %s", reason)
