"""Has a model compute its own training loss a chunk of tokens at a time.

The family's `forward` still runs, with its scaling and its auxiliary loss. It runs on a copy whose
output layer does nothing, so that its loss function gets the hidden states in place of the logits.
"""

import functools
import inspect
import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from moe_train.models.hooks import is_customised
from moe_train.models.readout import Head, logit_scale, output_on_stand_ins
from moe_train.models.transformer.routed_lm import PaddedHead
from moe_train.patching import altered_copy, attach
from moe_train.records import IGNORE

logger = logging.getLogger(__name__)


def fuse_loss(model: PreTrainedModel) -> str | None:
    """Give the model a new `forward`, or return why its loss stays as it is."""
    if "forward" in vars(model):
        # TRL's has a chunked loss of its own, for which there is `fuse_trl_head`.
        is_trls = (
            "fused_lm_head" in inspect.signature(model.forward, follow_wrapped=False).parameters
        )
        return None if is_trls else "another library has wrapped its forward; call fuse before it"
    if reason := _why_head_is_called(model) or _why_logits_are_needed(model):
        return reason

    # Trainer and `generate` read the signature.
    @functools.wraps(type(model).forward)
    def forward(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, *args, **kwargs)

    attach(model, forward=forward)
    return None


def _why_head_is_called(model: PreTrainedModel) -> str | None:
    """Return what is wrong now. peft, an engine or the user may change any of it after `fuse`."""
    head = model.get_output_embeddings()
    if head is None or model.loss_function is not ForCausalLMLoss:
        return "it is not a causal LM's cross-entropy"
    is_bare = type(head) in (nn.Linear, PaddedHead) and not is_customised(head)
    if not is_bare or type(head.weight) is not nn.Parameter:
        return "its output layer is adapted, sharded, quantised or hooked"
    return None


def _why_logits_are_needed(model: PreTrainedModel) -> str | None:
    if logit_scale(model) is None:
        return "it does more to its logits than to scale them"
    marker = torch.tensor(-1.0)
    output = output_on_stand_ins(model, loss_function=lambda *_, **__: marker.clone())
    if output is None or not torch.equal(output.loss, marker):
        return "it has a loss of its own on the logits"
    return None


def _forward(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    own_forward = type(model).forward
    if not _wants_only_loss(model, kwargs):
        return own_forward(model, *args, **kwargs)
    if reason := _why_head_is_called(model):
        _warn_once(reason)
        return own_forward(model, *args, **kwargs)
    head = model.get_output_embeddings()
    children = {name: nn.Identity() if m is head else m for name, m in model._modules.items()}
    loss_function = functools.partial(_loss_of_states, Head.of(model))
    twin = altered_copy(model, _modules=children, _loss_function=loss_function)
    output = own_forward(twin, *args, **kwargs)
    return type(output)(**{name: value for name, value in output.items() if name != "logits"})


def _wants_only_loss(model: PreTrainedModel, arguments: dict[str, Any]) -> bool:
    as_dict = arguments.get("return_dict")
    is_tuple = not (model.config.return_dict if as_dict is None else as_dict)
    kept = arguments.get("logits_to_keep", 0)
    names_logits = isinstance(kept, Tensor) or bool(kept)
    return model.training and arguments.get("labels") is not None and not (is_tuple or names_logits)


def _loss_of_states(
    head: Head,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORE,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Stand in for transformers' `ForCausalLMLoss`. The `logits` are the scaled hidden states."""
    if shift_labels is None:
        shift_labels = pad(labels[..., 1:], (0, 1), value=ignore_index)
    weight: Any = head.weight
    hidden = logits.flatten(0, -2).to(weight.device, weight.dtype)
    targets = shift_labels.flatten().to(weight.device)
    is_scored = targets != ignore_index
    count = is_scored.sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch)
    if hidden.is_cpu:  # a GPU would have to be waited for
        hidden, targets, is_scored = hidden[is_scored], targets[is_scored], is_scored[is_scored]
    return head.cross_entropy(hidden, targets.where(is_scored, IGNORE)) / count.to(weight.device)


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("fuse leaves the model's own loss: %s", reason)
