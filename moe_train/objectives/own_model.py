"""The objectives of `train_step`, whose model and batches are the user's."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, TypeGuard
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from moe_train.config.schema import Config
from moe_train.data.packing import FIELDS, as_batch
from moe_train.models.architectures import architecture_of
from moe_train.models.isolation import Most, check_causal, is_packed
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.packed_calls import keeping_documents_apart, packs_documents
from moe_train.models.readout import target_loss
from moe_train.models.transformer.routed_lm import RoutedConfig
from moe_train.objectives.objective import Objective
from moe_train.records import IGNORE, Batch

LossFunction = Callable[[Any, dict[str, Any]], Tensor]
CountFunction = Callable[[dict[str, Any]], Tensor | float]

_KNOWN = "transformers.", "moe_train."
_PASS_LOSS = "pass loss=, a function of the model and a batch that gives the mean loss"
_with_plain_loss: WeakSet[nn.Module] = WeakSet()  # the models whose loss is the cross-entropy


class _NextToken(Objective):
    """Of a transformers causal LM, whose logits need never exist all at once."""

    def __init__(self, config: Config, model: Any) -> None:
        super().__init__(config, getattr(model, "config", None))
        forward = getattr(model, "_orig_mod", model).forward  # inside torch.compile
        self._parameters = inspect.signature(forward).parameters

    def read(self, given: Mapping[str, Any]) -> Batch:
        extra = {key: value for key, value in given.items() if key not in FIELDS}
        if strays := [key for key in extra if key not in self._parameters]:
            raise ValueError(
                f"a batch has {strays[0]}, which is none of {', '.join(FIELDS)} and no argument of "
                f"the model's forward; remove it, or {_PASS_LOSS}"
            )
        known = {key: given[key] for key in FIELDS if key in given}
        return as_batch(known)._replace(features=extra)

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return target_loss(model, batch)


class _ReturnedLogits(_NextToken):
    """Of any module that takes the ids first."""

    def read(self, given: Mapping[str, Any]) -> Batch:
        batch = super().read(given)
        features: dict[str, Any] = {}
        if "position_ids" in given:  # with no mask and no cache, transformers keeps documents apart
            if not self._takes("position_ids"):
                raise ValueError(
                    f"the model takes no position_ids; leave them out, or {_PASS_LOSS}"
                )
            features = {"position_ids": batch.position_ids}
            if "use_cache" in self._parameters or self.backbone:
                features["use_cache"] = False
        elif "attention_mask" in given and self._takes("attention_mask"):
            features = {"attention_mask": given["attention_mask"]}
        elif (batch.valid[:, 1:] > batch.valid[:, :-1]).any():
            raise ValueError("the model takes no attention_mask, so pad on the right")
        return batch._replace(features={**batch.features, **features})

    def loss(self, model: Any, batch: Batch) -> Tensor:
        needs_isolating = "position_ids" in batch.features and is_packed(batch)
        with keeping_documents_apart(model) if needs_isolating else nullcontext():
            logits = self._logits(model, batch)
        if logits.shape[:-1] != batch.targets.shape:
            raise ValueError(
                f"for ids of shape {list(batch.targets.shape)}, the model gave "
                f"{list(logits.shape)}; return each position's logits, or {_PASS_LOSS}"
            )
        logits = logits.flatten(0, 1).float()
        targets = batch.targets.flatten()
        return cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")

    def _logits(self, model: Any, batch: Batch) -> Tensor:
        return _logits_in(model(batch.input_ids, **batch.features))

    def _takes(self, name: str) -> bool:
        return any(p.name == name or p.kind is p.VAR_KEYWORD for p in self._parameters.values())


class _ForeignLogits(_ReturnedLogits):
    """Of a transformers model with a `forward` from elsewhere, which may compute another loss."""

    def _logits(self, model: Any, batch: Batch) -> Tensor:
        """Return the logits. Until its loss is known, the model also gets the labels."""
        if model in _with_plain_loss or not self._takes("labels") or not self.count(batch):
            return super()._logits(model, batch)
        labels = batch.targets.roll(1, 1)  # a sequence's last position has no target
        returned, output = _split_loss(model(batch.input_ids, labels=labels, **batch.features))
        logits = _logits_in(output)
        if returned is not None:
            plain = cross_entropy(logits.detach().flatten(0, 1).float(), batch.targets.flatten())
            rounding = max(1e-5, 2 * torch.finfo(returned.dtype).eps)
            if not torch.allclose(returned.float(), plain, rtol=rounding):
                raise ValueError(
                    f"{type(model).__name__} has a loss of its own, which train_step would "
                    f"ignore; {_PASS_LOSS}"
                )
        _with_plain_loss.add(model)
        return logits


class _Function(_NextToken):
    def __init__(
        self, config: Config, model: Any, loss: LossFunction, count: CountFunction | None
    ) -> None:
        super().__init__(config, model)
        self._loss = loss
        self._count = count

    def read(self, given: Mapping[str, Any]) -> Batch:
        read = (key for key in FIELDS if key in given and (key != "labels" or _by_token(given)))
        return as_batch({key: given[key] for key in read})._replace(answers=dict(given))

    def prepare_apart(self, model: Any, batches: list[Batch], most: Most) -> list[Batch]:
        """Only the function knows what its batches mean, so they stay whole."""
        check_causal(model)
        return batches

    def count(self, batch: Batch) -> Tensor:
        given = dict(batch.answers)
        if self._count:
            return torch.as_tensor(self._count(given), device=batch.valid.device)
        if "labels" not in given and _holds_classes(targets := given.get("targets")):
            scored = targets >= 0  # no class is negative, whichever number marks an ignored target
            return (scored & batch.valid if scored.shape == batch.valid.shape else scored).sum()
        return super().count(batch) if _by_token(given) else (given["labels"] != IGNORE).sum()

    def loss(self, model: Any, batch: Batch) -> Tensor:
        needs_isolating = "position_ids" in batch.answers and packs_documents(batch)
        with keeping_documents_apart(model) if needs_isolating else nullcontext():
            mean = self._loss(model, dict(batch.answers))
        count = self.count(batch)
        if not isinstance(mean, Tensor) or mean.ndim:
            raise ValueError(f"loss= must return one number as a tensor; got {mean!r:.60}")
        return (mean.float() * count).where(count > 0, 0)  # the mean of nothing is NaN


def objective_for(
    model: nn.Module,
    config: Config,
    loss: LossFunction | None,
    count: CountFunction | None,
) -> _NextToken:
    settings = getattr(model, "config", None)
    has_aux_loss = getattr(settings, "output_router_logits", False)
    is_ours = isinstance(settings, RoutedConfig)  # which leaves its auxiliary losses to the step
    if loss:
        adds_load = config.balance.load and not config.balance.is_given("load")
        if has_aux_loss and not is_ours and moe_layers(model) and adds_load:
            raise ValueError(
                "with config.output_router_logits, the model's loss has a load-balancing loss, "
                "and train_step would add a second; turn that off, or pass balance={'load': 0}"
            )
        return _Function(config, model, loss, count)
    if count:
        raise ValueError("count= goes with loss=")
    if not isinstance(model, PreTrainedModel):
        return _ReturnedLogits(config, model)
    if obstacle := architecture_of(model.config).not_causal():
        raise ValueError(f"train_step predicts next tokens, but {obstacle}; use moe_train.train")
    if not type(model).forward.__module__.startswith(_KNOWN):
        return _ForeignLogits(config, model)
    if model.get_output_embeddings() is None:
        raise TypeError(f"{type(model).__name__} is no causal LM; {_PASS_LOSS}")
    if has_aux_loss and not is_ours:
        if not moe_layers(model):
            return _ReturnedLogits(config, model)
        warnings.warn("balance= takes the place of the model's own auxiliary loss", stacklevel=3)
    return _NextToken(config, model)


def _holds_classes(targets: object) -> TypeGuard[Tensor]:
    return isinstance(targets, Tensor) and targets.dtype in (torch.int32, torch.int64)


def _by_token(given: Mapping[str, Any]) -> bool:
    """Return whether it has a label for each token, or none.

    A classifier has one for each sequence.
    """
    return len({given[key].shape for key in ("input_ids", "labels") if key in given}) < 2


def _split_loss(output: Any) -> tuple[Tensor | None, Any]:
    """Return the loss that a transformers model returns, if any, and the rest of its output."""
    if isinstance(output, Mapping):
        rest = dict(output)
        return rest.pop("loss", None), rest
    if isinstance(output, tuple) and _is_number(output[0]):
        return output[0], output[1:]
    return None, output


def _logits_in(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        parts = dict(output)
    elif isinstance(output, tuple | list):
        parts = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        parts = {name: getattr(output, name) for name in dir(output) if not name.startswith("_")}
    for name, part in parts.items():
        if part is not None and ("loss" in str(name) or any(map(_is_number, tree_leaves(part)))):
            raise ValueError(
                f"the model returns a loss (as its output {name!r}), which train_step would "
                f"ignore; {_PASS_LOSS}"
            )
    logits = parts.get("logits", output[0] if isinstance(output, tuple | list) else None)
    if not isinstance(logits, Tensor):
        raise ValueError(
            f"the model must return logits: alone, first in a tuple, or as .logits; or {_PASS_LOSS}"
        )
    return logits


def _is_number(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()
