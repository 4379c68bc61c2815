"""How a model's packed documents are kept from seeing each other."""

import inspect
import logging
import re
import sys
from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.data.packing import as_batch, documents_in, grouped_by_length
from moe_train.errors import first_that_holds
from moe_train.models.architectures import architecture_of
from moe_train.models.attention import BOUNDED, FLASH, attention_in_use, misfit
from moe_train.models.readout import hidden_states, logit_scale
from moe_train.records import IGNORE, Batch

logger = logging.getLogger(__name__)

Observe = Callable[[Callable[[Batch], Any], Batch], Any]


class Isolation(Enum):
    POSITIONS = "packed, and kept apart by their positions"
    BOUNDARIES = "packed, and the recurrent layers are given their boundaries"
    SEQUENCES = "each in a sequence of its own, grouped by length"


_BY_POSITIONS = {"full_attention", "sliding_attention"}
_RECURRENT = {"linear_attention", "mamba", "conv"}
# By their classes' names. They look back, or pool tokens, only in rows longer than a probe's.
_FAR_SIGHTED = re.compile("Indexer|Compressor|N[Gg]ram")
_KERNEL = re.compile(r'use_kernel_func_from_hub_with_fallback\(\s*"\w+",\s*"(\w+)"')
_chosen: WeakKeyDictionary[nn.Module, Isolation] = WeakKeyDictionary()
_guessed: WeakKeyDictionary[nn.Module, Isolation] = WeakKeyDictionary()


def isolation_of(model: nn.Module) -> Isolation:
    """What `probe_isolation` has found, or else the way that is safe for its kinds of layer."""
    if model not in _guessed:
        needed = _needed(model)
        _guessed[model] = needed if needed is Isolation.POSITIONS else Isolation.SEQUENCES
    return _chosen.get(model, _guessed[model])


def _needed(model: nn.Module) -> Isolation:
    """At the least."""
    if not isinstance(model, PreTrainedModel) or architecture_of(model.config).isolates_documents:
        return Isolation.POSITIONS
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    kinds -= {*_BY_POSITIONS, "moe", "mlp"}
    if kinds - _RECURRENT or any(_FAR_SIGHTED.search(type(m).__name__) for m in model.modules()):
        return Isolation.SEQUENCES
    is_recurrent = kinds or any(isinstance(module, nn.Conv1d) for module in model.modules())
    return Isolation.BOUNDARIES if is_recurrent else Isolation.POSITIONS


def why_unsplit(model: PreTrainedModel) -> str | None:
    """What keeps sequence parallelism from the model. Only attention gets whole sequences."""
    rope = str(getattr(model.config.get_text_config(), "rope_parameters", None))
    faults = {
        "layers that mix tokens outside attention": isolation_of(model) is not Isolation.POSITIONS,
        "a RoPE that changes with the longest position": re.search("dynamic|longrope", rope),
    }
    return misfit(model) or first_that_holds(faults)


def probe_isolation(model: PreTrainedModel, observe: Observe, exact: bool) -> None:
    """Try the cheapest way that could do, once for a model. Every rank must call it.

    The model computes in fp32 if it is `exact`.
    """
    if model in _chosen or architecture_of(model.config).isolates_documents:
        return
    way = _needed(model)
    if way is Isolation.BOUNDARIES and _has_kernels(model):
        BOUNDED.add(model)
    if way is Isolation.POSITIONS or model in BOUNDED:
        rows = [[1, 2, 3, 4], [5, 6, 3, 4]]
        given = ({"input_ids": [row], "position_ids": [[0, 1, 0, 1]]} for row in rows)
        batches = (as_batch({key: torch.tensor(x) for key, x in own.items()}) for own in given)
        one, other = (observe(partial(_hidden_states, model), batch).float() for batch in batches)
        first, second = (one - other).view(2, -1).norm(dim=1)
        if second <= (1e-4 if exact else 2e-2) * first:
            _chosen[model] = way
            return
    BOUNDED.discard(model)
    _chosen[model] = Isolation.SEQUENCES


def _has_kernels(model: PreTrainedModel) -> bool:
    """Those of its recurrent layers, for a GPU. transformers' own code takes no boundaries."""
    holders = (m for m in model.modules() if any(isinstance(c, nn.Conv1d) for c in m.children()))
    sources = [inspect.getsource(sys.modules[name]) for name in {m.__module__ for m in holders}]
    packages = {package for source in sources for package in _KERNEL.findall(source)}
    return model.device.type == "cuda" and bool(packages) and all(map(find_spec, packages))


def _hidden_states(model: PreTrainedModel, batch: Batch) -> Tensor:
    """It reads the output matrix as a loss does, outside its module.

    ZeRO-3 records a run's first pass, and fails on one of the same modules that reads more weights.
    """
    hidden = hidden_states(model, batch)
    if logit_scale(model) is not None:
        _ = model.get_output_embeddings().weight
    return hidden


def isolated(model: nn.Module, batches: list[Batch], most: Callable[[int], int]) -> list[Batch]:
    """The same tokens and targets, in batches that are no larger, and as many on every rank.

    `most` gives the largest of the ranks' numbers. A batch with further arguments or answers is
    left whole, since only its objective could cut those.
    """
    way = isolation_of(model)
    if way is Isolation.POSITIONS:
        return batches
    if way is Isolation.BOUNDARIES:  # which count along a single row
        if attention_in_use(model) == FLASH:
            return batches
        apart = [_row(batch, row) for batch in batches for row in range(len(batch.valid))]
    elif any(batch.features or batch.answers for batch in batches):
        apart = batches
        if any(map(_is_packed, batches)):
            _warn_of_a_leak(type(model).__name__)
    else:
        packed = [batch for batch in batches if _is_packed(batch)]
        apart = [batch for batch in batches if not _is_packed(batch)]
        documents = [document for batch in packed for document in documents_in(batch)]
        apart += grouped_by_length(documents, max(batch.valid.numel() for batch in batches))
    zeros = torch.zeros_like(batches[0].input_ids[:1, :2])
    idle = Batch(zeros, zeros + IGNORE, zeros, zeros.bool(), batches[0].keys[:1])
    return apart + [idle] * (most(len(apart)) - len(apart))


@cache
def _warn_of_a_leak(name: str) -> None:
    logger.warning(
        "%s lets a document see those before it in its sequence, since batches with features, "
        "answers or a loss of your own are not regrouped",
        name,
    )


def _row(batch: Batch, row: int) -> Batch:
    return batch._replace(documents=None).map(lambda tensor: tensor[row : row + 1])


def _is_packed(batch: Batch) -> bool:
    """Whether anything comes before a document in its row."""
    return bool(((batch.position_ids[:, 1:] == 0) & batch.valid[:, 1:]).any())
