"""From packed sequences to logits and their loss, for any transformers causal LM."""

import copy
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from moe_train.models.attention import packed_inputs, sharing_for
from moe_train.models.finetune.token_rows import added_rows
from moe_train.models.held_weights import learns, weight_of
from moe_train.models.hf.wrappers import LeftOut, causal_lm_of
from moe_train.models.mtp.heads import Heads
from moe_train.models.shared_attention import repeated
from moe_train.models.transformer.routed_lm import PaddedHead, RoutedForCausalLM
from moe_train.patching import altered_copy
from moe_train.records import IGNORE, Batch
from moe_train_kernels import linear_cross_entropy
from moe_train_kernels.cross_entropy import AddedRows, LossOf, linear_loss
from moe_train_kernels.linear import frozen_linear
from moe_train_kernels.matrices import Weight
from moe_train_kernels.precision import product_dtype

_TOKENS_AT_ONCE = 256
_ALL = slice(None)
_STATES = [[[1.0, -3.0, 40.0, -900.0]]]  # of one token, for a probe. A cap would bend the last
_scales: WeakKeyDictionary[nn.Module, float | None] = WeakKeyDictionary()


def body_of(model: PreTrainedModel) -> nn.Module:
    """Return all of a model but its output layer."""
    model = causal_lm_of(model)
    inner = (child for child in model.children() if isinstance(child, PreTrainedModel))
    body: nn.Module = next(inner, model) if model.base_model is model else model.base_model
    return body


def hidden_states(model: PreTrainedModel, batch: Batch) -> Tensor:
    """Return the last layer's output, [R, L, d]."""
    hidden = _computed_states(model, batch)
    return _of_tokens(model, batch, hidden).view(*batch.input_ids.shape, -1)


def _computed_states(model: PreTrainedModel, batch: Batch) -> Tensor:
    """Return the last layer's output for all tokens [T, d], or for the distinct ones [N, d]."""
    hidden: Tensor = body_of(model)(**body_inputs(model, batch)).last_hidden_state
    return hidden.flatten(0, 1)


def body_inputs(model: PreTrainedModel, batch: Batch) -> dict[str, Any]:
    """Return the arguments with which a model's body computes a packed batch."""
    inputs = _inputs(model, batch)
    if isinstance(model, RoutedForCausalLM):
        sharing = sharing_for(model, batch)
        valid = sharing.distinct(batch.valid) if sharing else batch.valid
        inputs |= {"packed": True, "valid": valid}
    return inputs


def _of_tokens(
    model: PreTrainedModel, batch: Batch, computed: Tensor, tokens: Tensor | slice = _ALL
) -> Tensor:
    """Return those tokens of the flattened batch, from a result for each that was computed."""
    sharing = sharing_for(model, batch)
    return repeated(computed, sharing.sources[tokens]) if sharing else computed[tokens]


def target_loss(model: PreTrainedModel, batch: Batch) -> Tensor:
    """Return the summed cross-entropy. Where the model allows, the logits never exist whole."""
    targets = batch.targets.flatten()
    if (scale := logit_scale(model)) is None:
        logits = whole_logits(model, batch).flatten(0, 1).float()
        return cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")
    hidden = hidden_states(model, batch).flatten(0, 1)
    return Head.of(model).cross_entropy(hidden if scale == 1 else hidden * scale, targets)


class Head(NamedTuple):
    """What an output layer multiplies by, for the losses that do not call it."""

    weight: Weight
    vocab_size: int  # any further rows are padding
    added: AddedRows | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Head":
        layer = model.get_output_embeddings()
        weight = weight_of(layer, "weight")
        vocab_size = layer.config.vocab_size if isinstance(layer, PaddedHead) else weight.shape[0]
        return cls(weight, vocab_size, added_rows(layer))

    def cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the summed cross-entropy, computed a chunk of tokens at a time."""
        options: dict[str, Any] = {"added": self.added, "num_classes": self.vocab_size}
        return linear_cross_entropy(hidden, self.weight, targets, ignore_index=IGNORE, **options)

    def loss(self, hidden: Tensor, loss_of: LossOf) -> tuple[Tensor, Tensor]:
        """Return what `linear_loss` does. `loss_of` sees no logits of the padding."""

        def loss_of_padded(logits: Tensor, chunk: slice) -> Tensor:
            return loss_of(logits[:, : self.vocab_size], chunk)

        return linear_loss(hidden, self.weight, loss_of_padded, self.added)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of these hidden states, in fp32."""
        weight = self.weight
        logits = hidden @ weight.T if learns(weight) else frozen_linear(hidden, weight)
        logits = logits[:, : self.vocab_size].float()
        if self.added is None:
            return logits
        changes = hidden @ self.added.rows.to(hidden.dtype).T
        return logits.index_add(1, self.added.classes, changes.float())


class Logits(NamedTuple):
    """The logits of some tokens. Where the model allows, they never exist all at once."""

    rows: Tensor  # [T, d] to multiply with the head or, without one, [T, V]
    head: Head | None

    @classmethod
    def of(cls, model: PreTrainedModel, batch: Batch, tokens: Tensor | slice) -> "Logits":
        """Run the model, for those `tokens` of the flattened batch."""
        if (scale := logit_scale(model)) is None:
            return cls(_of_tokens(model, batch, _computed_logits(model, batch), tokens), None)
        hidden = _of_tokens(model, batch, _computed_states(model, batch), tokens)
        return cls(scale * hidden, Head.of(model))

    def loss(self, loss_of: LossOf) -> tuple[Tensor, Tensor]:
        """Return the sum of `loss_of` over the tokens, and its terms without gradients."""
        if self.head is not None:
            return self.head.loss(self.rows, loss_of)
        terms = loss_of(self.rows.float(), slice(None))
        return terms.sum(), terms.detach()

    def reader(self) -> Callable[[slice], Tensor]:
        """Return a function that gives a chunk's logits, in fp32."""
        if self.head is None:
            return lambda chunk: self.rows[chunk].float()
        rows = self.rows.to(product_dtype(self.rows))
        head = self.head
        if learns(head.weight):  # once, for all chunks
            head = head._replace(weight=head.weight.to(rows.dtype))
        return lambda chunk: head.logits(rows[chunk])


def loss_and_guesses(model: PreTrainedModel, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return `target_loss` of one of our models, and each position's loss and likeliest token."""
    hidden = hidden_states(model, batch).flatten(0, 1)
    head = Head.of(model)
    targets = batch.targets.flatten()
    scored = (targets != IGNORE).nonzero()[:, 0]
    hidden = hidden[scored]
    losses = torch.zeros_like(targets).float()
    guesses = torch.zeros_like(targets)
    with torch.no_grad():
        chunks = scored.split(_TOKENS_AT_ONCE), hidden.split(_TOKENS_AT_ONCE)
        for places, chunk in zip(*chunks, strict=True):
            logits = head.logits(chunk)
            losses[places] = cross_entropy(logits, targets[places], reduction="none")
            guesses[places] = logits.argmax(1)
    loss = head.cross_entropy(hidden, targets[scored])
    return loss, losses.view_as(batch.targets), guesses.view_as(batch.targets)


def valid_logits(model: PreTrainedModel, batch: Batch) -> Iterator[Tensor]:
    """Run the model now, and give the logits of all but the padding, some at a time."""
    logits = Logits.of(model, batch, batch.valid.flatten())
    starts = range(0, max(1, len(logits.rows)), _TOKENS_AT_ONCE)
    return map(logits.reader(), (slice(start, start + _TOKENS_AT_ONCE) for start in starts))


def logit_scale(model: PreTrainedModel) -> float | None:
    """Return c if the logits are c times a plain matmul with the output matrix, or else None."""
    if model not in _scales:
        _scales[model] = _probe(causal_lm_of(model))
    return _scales[model]


def _probe(model: PreTrainedModel) -> float | None:
    if (output := output_on_stand_ins(model)) is None:
        return None
    logits = output.logits
    hidden = torch.tensor(_STATES)
    scale = float(logits[0, 0, 0])
    return scale if logits.shape == hidden.shape and logits.allclose(scale * hidden) else None


def output_on_stand_ins(model: PreTrainedModel, loss_function: Any = None) -> Any:
    """Run the model's forward on stand-ins for its body and output layer, or else return None.

    With a `loss_function`, it gets labels too.
    """
    head = model.get_output_embeddings()
    body = body_of(model)
    names = {m: name for name, m in model.named_children() if not isinstance(m, LeftOut | Heads)}
    if not _only_multiplies(head) or names.keys() != {head, body}:
        return None
    hidden = torch.tensor(_STATES)
    stand_ins = {names[head]: nn.Identity(), names[body]: lambda *_, **__: _Output(hidden)}
    twin = altered_copy(model, _modules=stand_ins, config=copy.copy(model.config))
    twin.config.output_router_logits = False
    twin.config.return_dict = True
    inputs = {"input_ids": torch.zeros(1, 1).long()}
    if loss_function:
        twin.loss_function = loss_function
        inputs["labels"] = inputs["input_ids"]
    try:
        return type(model).forward(twin, **inputs)
    except (AttributeError, TypeError):  # it reaches inside them
        return None


def _only_multiplies(head: nn.Module | None) -> bool:
    """Another library's subclass with a `forward` of its own may do more, as Dory's scales."""
    if not isinstance(head, nn.Linear) or head.bias is not None:
        return False
    forward = type(head).forward
    return forward is nn.Linear.forward or forward.__module__.startswith("moe_train.")


class _Output(SimpleNamespace):
    """Stands in for a body's output: it has the hidden states, and None for all else."""

    def __init__(self, hidden: Tensor) -> None:
        super().__init__(last_hidden_state=hidden)

    def __getitem__(self, index: int) -> Any:
        return [self.last_hidden_state][index]

    def __getattr__(self, name: str) -> None:
        return None


def whole_logits(model: PreTrainedModel, batch: Batch) -> Tensor:
    """Return the logits [R, L, V]. It skips the model's hooks, inside which an engine runs it."""
    logits = _computed_logits(model, batch)
    return _of_tokens(model, batch, logits).view(*batch.input_ids.shape, -1)


def _computed_logits(model: PreTrainedModel, batch: Batch) -> Tensor:
    logits: Tensor = causal_lm_of(model).forward(**_inputs(model, batch)).logits
    return logits.flatten(0, 1)


def _inputs(model: PreTrainedModel, batch: Batch) -> dict[str, Any]:
    return {**packed_inputs(model, batch), **batch.features}
