"""How a model's packed documents are kept from seeing each other."""

import re
from collections.abc import Callable
from enum import Enum
from functools import partial
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.data.packing import as_batch, documents_in, grouped_by_length, one_to_a_row
from moe_train.errors import UserError, first_that_holds
from moe_train.models.architectures import architecture_of
from moe_train.models.attention import BOUNDED, misfit, uses_transformers_flash
from moe_train.models.hf.delta_net import takes_bounds
from moe_train.models.hf.families import facts_of
from moe_train.models.mtp.predictions import predictions
from moe_train.models.readout import Head, logit_scale
from moe_train.models.rope import rope_follows_length
from moe_train.records import IGNORE, Batch

Observe = Callable[[Callable[[Batch], Any], Batch], Any]
Most = Callable[[int], int]  # gives the largest of the ranks' numbers


class Isolation(Enum):
    POSITIONS = "packed, and kept apart by their positions"
    BOUNDARIES = "packed, and the recurrent layers are given their boundaries"
    SEQUENCES = "each in a sequence of its own, grouped by length"


_BY_POSITIONS = {"full_attention", "sliding_attention"}
_RECURRENT = {"linear_attention", "mamba", "conv"}
# By their classes' names. They look back, or pool tokens, only in rows longer than a probe's.
_FAR_SIGHTED = re.compile("Indexer|Compressor|N[Gg]ram")
_chosen: WeakKeyDictionary[nn.Module, Isolation] = WeakKeyDictionary()
_guessed: WeakKeyDictionary[nn.Module, Isolation] = WeakKeyDictionary()


def text_model_in(model: nn.Module) -> PreTrainedModel | None:
    """The transformers model that reads the ids: the module itself, or one that it wraps."""
    if isinstance(model, PreTrainedModel):
        return model
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.main_input_name == "input_ids":
            return module
    return None


def isolation_of(module: nn.Module) -> Isolation:
    """What `probe_isolation` has found, or else the way that is safe for its kinds of layer."""
    if (model := text_model_in(module)) is None:
        return Isolation.POSITIONS
    if model not in _guessed:
        needed = _needed(model)
        _guessed[model] = needed if needed is Isolation.POSITIONS else Isolation.SEQUENCES
    way = _chosen.get(model, _guessed[model])
    if way is Isolation.BOUNDARIES and not _heeds_boundaries(model):  # our ops were only lent to it
        return Isolation.SEQUENCES
    return way


def takes_packed_batches(module: nn.Module) -> bool:
    """Whether the model keeps documents apart in any batch, as it is."""
    way = isolation_of(module)
    is_on_our_ops = way is Isolation.BOUNDARIES and text_model_in(module) not in BOUNDED
    return way is Isolation.POSITIONS or is_on_our_ops


def _heeds_boundaries(model: PreTrainedModel) -> bool:
    return model in BOUNDED or takes_bounds(model)


def _needed(model: PreTrainedModel) -> Isolation:
    """The cheapest way that the model's kinds of layer could allow."""
    if architecture_of(model.config).isolates_documents:
        return Isolation.POSITIONS
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    kinds -= {*_BY_POSITIONS, "moe", "mlp"}
    if kinds - _RECURRENT or any(_FAR_SIGHTED.search(type(m).__name__) for m in model.modules()):
        return Isolation.SEQUENCES
    is_recurrent = kinds or any(isinstance(module, nn.Conv1d) for module in model.modules())
    return Isolation.BOUNDARIES if is_recurrent else Isolation.POSITIONS


def mixes_only_by_attention(model: PreTrainedModel) -> bool:
    """Whether an attention mask can say all that each token sees."""
    return _needed(model) is Isolation.POSITIONS


def why_unsplit(model: PreTrainedModel) -> str | None:
    """What keeps sequence parallelism from the model. Only attention gets whole sequences."""
    faults = {
        "layers that mix tokens outside attention": isolation_of(model) is not Isolation.POSITIONS,
        "a RoPE that changes with the longest position": rope_follows_length(model.config),
    }
    return misfit(model) or first_that_holds(faults)


def probe_isolation(
    model: PreTrainedModel, observe: Observe, exact: bool, most: Most = int
) -> None:
    """Try the cheapest way that could do, once for a model. Every rank must call it.

    The model computes in fp32 if it is `exact`. All ranks take the same way, since it decides
    how many passes they run.
    """
    if model in _chosen or architecture_of(model.config).isolates_documents:
        return
    way = _needed(model)
    needs_kernels = way is Isolation.BOUNDARIES and not takes_bounds(model)
    if needs_kernels and not most(not _has_kernels(model)):
        BOUNDED.add(model)
    may_stay_packed = way is Isolation.POSITIONS or (
        way is Isolation.BOUNDARIES and _heeds_boundaries(model)
    )
    if may_stay_packed and not most(_leaks(model, observe, exact)):
        _chosen[model] = way
    else:
        BOUNDED.discard(model)
        _chosen[model] = Isolation.SEQUENCES


def _leaks(model: PreTrainedModel, observe: Observe, exact: bool) -> bool:
    """Return whether each sequence's second document changes when the first ones do.

    Both versions go through in one pass, since a large model's weights take long to read. Some
    kernels find the documents only in a batch of one sequence, which this never is.
    """
    ids = torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8], [5, 6, 3, 4], [1, 2, 7, 8]])
    batch = as_batch({"input_ids": ids, "position_ids": torch.tensor([[0, 1, 0, 1]] * 4)})
    hidden = observe(partial(_hidden_states, model), batch).float()
    change = hidden[:2] - hidden[2:]  # [2, 4, d]
    first, second = change[:, :2].norm(), change[:, 2:].norm()
    return not second <= (1e-4 if exact else 2e-2) * first


def _has_kernels(model: PreTrainedModel) -> bool:
    """Return whether its recurrent layers run on their own GPU kernels, which take boundaries."""
    packages = set()
    for module in model.modules():
        if isinstance(module, nn.Conv1d):
            packages.add("causal_conv1d")
        if hasattr(module, "A_log"):  # the decay of a Mamba mixer, or of a gated delta rule
            packages.add("mamba_ssm" if hasattr(module, "ssm_state_size") else "fla")
    return model.device.type == "cuda" and bool(packages) and all(map(find_spec, packages))


def _hidden_states(model: PreTrainedModel, batch: Batch) -> Tensor:
    """It reads the output matrix as a loss does, outside its module.

    ZeRO-3 records a run's first pass, and fails on one of the same modules that reads more weights.
    """
    hidden = torch.cat([prediction.hidden for prediction in predictions(model, batch)], 2)
    if logit_scale(model) is not None:
        Head.of(model)
    return hidden


def check_causal(module: nn.Module) -> None:
    """Refuse a family whose tokens see later ones, which no arrangement of a batch can mend."""
    model = text_model_in(module)
    if model is not None and (reason := facts_of(model.config).refusal):
        raise UserError(f"{type(model).__name__} cannot be trained or scored: {reason}")


def check_apart(model: nn.Module, prepared: list[Batch]) -> None:
    """Refuse batches that an objective has packed again, after they were `isolated`."""
    if isolation_of(model) is Isolation.SEQUENCES and any(map(is_packed, prepared)):
        raise UserError(
            f"{type(model).__name__} would let a document see what comes before it in its "
            "sequence; in the objective's `prepare`, give each document a sequence of its own"
        )


def isolated(
    model: nn.Module, batches: list[Batch], most: Most, in_pairs: bool = False
) -> list[Batch]:
    """The same tokens and targets, in batches that the model keeps apart, as many on every rank.

    They are no larger than the given ones, unless the documents come `in_pairs`: then each batch
    keeps its documents, in their order.
    """
    check_causal(model)
    text_model, way = text_model_in(model), isolation_of(model)
    if text_model is None or takes_packed_batches(model):
        return batches
    if way is Isolation.SEQUENCES:
        apart = _regrouped(type(text_model).__name__, batches, in_pairs)
    elif uses_transformers_flash(text_model) and not batches[0].features:
        apart = batches
    else:  # joined into one sequence, they would need a mask of all their tokens squared
        apart = [_row(batch, row) for batch in batches for row in range(len(batch.valid))]
    missing = most(len(apart)) - len(apart)
    return apart + [_idle(batches[0]) for _ in range(missing)]


def _regrouped(name: str, batches: list[Batch], in_pairs: bool) -> list[Batch]:
    """Give each document a sequence of its own."""
    tokens = max(batch.valid.numel() for batch in batches)
    regrouped: list[Batch] = []
    documents: list[Batch] = []
    for batch in batches:
        if not is_packed(batch):
            regrouped.append(batch)
        elif batch.features or batch.answers:
            _check_cuttable(name, batch)
            numbered = list(documents_in(_numbered(batch)))
            regrouped += [_filled(group, batch) for group in grouped_by_length(numbered, tokens)]
        elif in_pairs:
            regrouped.append(one_to_a_row(list(documents_in(batch))))
        else:
            documents += documents_in(batch)
    return regrouped + grouped_by_length(documents, tokens)


def _check_cuttable(name: str, batch: Batch) -> None:
    whole = [key for key, value in batch.features.items() if _is_uncuttable(value, batch)]
    if whole := [*whole, *batch.answers]:
        raise UserError(
            f"{name} would let a document see what comes before it in its sequence, and the "
            f"batch's `{whole[0]}` cannot be cut into documents; give each document a sequence of "
            "its own, padded on the right"
        )


def _is_uncuttable(feature: object, batch: Batch) -> bool:
    """Only a tensor with an entry for each token can be cut. A plain setting needs no cutting."""
    if isinstance(feature, Tensor):
        return feature.shape[:2] != batch.valid.shape
    return not isinstance(feature, int | float | str | None)


def _numbered(batch: Batch) -> Batch:
    """Put each token's place in the flattened batch where its id is."""
    places = torch.arange(batch.valid.numel(), device=batch.valid.device)
    return batch._replace(input_ids=places.view_as(batch.valid))


def _filled(numbered: Batch, source: Batch) -> Batch:
    """Replace the places that `_numbered` gave with the source's ids and features."""

    def gather(tensor: Tensor) -> Tensor:
        gathered = tensor.flatten(0, 1)[numbered.input_ids]
        gathered[~numbered.valid] = 0
        return gathered

    features = {
        key: gather(value) if isinstance(value, Tensor) else value
        for key, value in source.features.items()
        if not _is_uncuttable(value, source)
    }
    return numbered._replace(input_ids=gather(source.input_ids), features=features)


def _idle(like: Batch) -> Batch:
    """A batch of nothing but padding, for a rank that has fewer passes to run than another."""
    zeros = like.input_ids.new_zeros(1, 2)
    idle = _filled(Batch(zeros, zeros + IGNORE, zeros, zeros.bool(), like.keys[:1]), like)
    of_rows = {name: each.new_zeros(1) for name, each in like.answers.items() if each.ndim == 1}
    return idle._replace(answers=of_rows)


def _row(batch: Batch, row: int) -> Batch:
    return batch._replace(documents=None).map(lambda tensor: tensor[row : row + 1])


def is_packed(batch: Batch) -> bool:
    """Whether anything comes before a document in its sequence, with no mask that hides it."""
    if "attention_mask" in batch.features:
        return False
    return bool(((batch.position_ids[:, 1:] == 0) & batch.valid[:, 1:]).any())
