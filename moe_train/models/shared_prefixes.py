"""Finds the tokens that a batch's documents have in common, so that a model computes them once.

In a causal model, documents that begin alike have the same hidden states until they part. A marked
batch keeps every document whole. The functions of `readout.py` run the model on its distinct tokens
alone, and give results for all of them, so the loss and its gradients stay as they are.
"""

import logging
import re
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.errors import first_that_holds
from moe_train.models.architectures import extension_in
from moe_train.models.attention import use_shared_attention, why_attention_cannot_share
from moe_train.models.hf.wrappers import causal_lm_of, text_model_of
from moe_train.models.isolation import Isolation, isolation_of
from moe_train.models.moe.routed_layer import moe_layers, path_routers
from moe_train.models.rope import rope_follows_length
from moe_train.records import AttentionBlock, Batch, Sharing

logger = logging.getLogger(__name__)

_RANDOM_SETTINGS = re.compile("dropout|pdrop|jitter|layerdrop")
_MOST_PADDED = 1.5  # a block's scores, over those that its documents need
_FEW_SCORES = 2**14  # to pad with so many costs less than another block would
_ruled_out: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
_can_share: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def share_prefixes(model: PreTrainedModel, batch: Batch) -> Batch:
    """Mark what each document of a batch has in common with the one before it.

    Call it last in an objective's `prepare`: the mark lapses if the batch's tokens are replaced or
    sliced. The batch comes back unmarked if the model cannot share, if it has `features`, or if no
    token would be saved. A batch that is on a GPU already, as a validation's is, costs a wait.
    """
    if not enable_sharing(model) or batch.features or not batch.valid.any():
        return batch
    sharing = find_sharing(batch.map(Tensor.cpu)._replace(documents=None))
    if len(sharing.places) == batch.valid.numel():
        return batch
    return batch.with_sharing(sharing.to(batch.valid.device))


def enable_sharing(model: PreTrainedModel) -> bool:
    """Have a model follow the marks on batches, if it can. The first call logs why it cannot."""
    if model not in _can_share:
        reason = why_unshared(model)
        _can_share[model] = reason is None
        if reason:
            message = "%s computes a shared prompt again for each answer, because of %s"
            logger.info(message, type(model).__name__, reason)
        else:
            use_shared_attention(model)
    return _can_share[model]


def rule_out_sharing(model: PreTrainedModel, reason: str) -> None:
    """Keep a model from sharing, for a setting of its run that the model itself does not show."""
    _ruled_out[model] = reason


def why_unshared(model: PreTrainedModel) -> str | None:
    """Return what keeps a model from computing a token once for all of its copies."""
    routers = [router for layer in moe_layers(model) for router in layer.routers]
    packages = {
        type(module).__module__.partition(".")[0]
        for module in (text_model_of(causal_lm_of(model)), *routers)
    }
    settings = model.config.get_text_config().to_dict()
    random_settings = [
        key
        for key, value in settings.items()
        if isinstance(value, float) and value and _RANDOM_SETTINGS.search(key)
    ]
    has_dropout = any(isinstance(module, nn.Dropout) and module.p for module in model.modules())
    stays_packed = isolation_of(model) is Isolation.POSITIONS
    reason = first_that_holds(
        {
            "layers that need each document whole": not stays_packed,
            "a model or a router that has code of its own": extension_in(model.config)
            or packages - {"transformers", "moe_train"},
            "a RoPE that changes with the longest position": rope_follows_length(model.config),
            f"its {' and '.join(random_settings)}": random_settings,
            "dropout": has_dropout,
            "a limit on the experts' capacity": any(r.config.capacity_factor for r in routers),
            "router noise": any(router.config.noise for router in routers),
            "model.paths": path_routers(model),
        }
    )
    return _ruled_out.get(model) or reason or why_attention_cannot_share(model)


class _Document(NamedTuple):
    """A document that has tokens of its own. Its tensors number the distinct tokens."""

    queries: Tensor  # those that no earlier document has, which are its last
    keys: Tensor  # all of them


def find_sharing(batch: Batch) -> Sharing:
    """Return the distinct tokens of a CPU batch that is not all padding."""
    identities = _identities(batch)
    is_valid = batch.valid.flatten()
    sources = torch.zeros(len(is_valid), dtype=torch.int64)
    own_places = []
    documents = []
    distinct = 0
    previous = sources[:0]
    for start, end in pairwise(batch.document_bounds().tolist()):
        places = start + is_valid[start:end].nonzero()[:, 0]
        if not len(places):
            continue
        common = _common_length(identities[previous], identities[places])
        queries = torch.arange(distinct, distinct + len(places) - common)
        keys = torch.cat([sources[previous[:common]], queries])
        sources[places] = keys
        if len(queries):
            own_places.append(places[common:])
            documents.append(_Document(queries, keys))
        distinct += len(queries)
        previous = places

    groups = _grouped_by_size(documents)
    return Sharing(
        places=torch.cat(own_places),
        sources=sources,
        query_bounds=_bounds([document.queries for document in documents]),
        keys=torch.cat([document.keys for document in documents]),
        key_bounds=_bounds([document.keys for document in documents]),
        longest=max(len(document.keys) for document in documents),
        blocks=tuple(map(_block_of, groups)),
        block_places=_block_places(groups, distinct),
    )


def _identities(batch: Batch) -> Tensor:
    """Return [T, ...] all that two tokens must agree in, to be computed as one."""
    fields = [batch.input_ids.reshape(-1, 1), batch.position_ids.reshape(-1, 1)]
    if batch.routes is not None:
        fields.append(batch.routes.flatten(2).flatten(0, 1))
    return torch.cat([field.int() for field in fields], 1)


def _common_length(first: Tensor, second: Tensor) -> int:
    shorter = min(len(first), len(second))
    agrees = (first[:shorter] == second[:shorter]).all(1)
    return int(agrees.cumprod(0).sum())


def _bounds(runs: list[Tensor]) -> Tensor:
    return torch.tensor([0, *map(len, runs)]).cumsum(0).int()


def _grouped_by_size(documents: list[_Document]) -> list[list[_Document]]:
    """Return groups of documents that need little padding to be of one size."""
    groups: list[list[_Document]] = []
    most_keys = needed = 0
    for document in sorted(documents, key=lambda document: -len(document.queries)):
        scores = len(document.queries) * len(document.keys)
        most_keys = max(most_keys, len(document.keys))
        needed += scores
        group = groups[-1] if groups else []
        padded = (len(group) + 1) * len(group[0].queries) * most_keys if group else 0
        if group and padded <= _MOST_PADDED * needed + _FEW_SCORES:
            group.append(document)
        else:
            groups.append([document])
            most_keys = len(document.keys)
            needed = scores
    return groups


def _block_of(documents: list[_Document]) -> AttentionBlock:
    positions = [torch.arange(len(keys) - len(queries), len(keys)) for queries, keys in documents]
    return AttentionBlock(
        queries=_stacked([document.queries for document in documents]),
        positions=_stacked(positions),
        keys=_stacked([document.keys for document in documents]),
    )


def _stacked(runs: list[Tensor]) -> Tensor:
    """Stack runs of unequal lengths. A shorter one repeats its last entry."""
    columns = torch.arange(max(map(len, runs)))
    return torch.stack([run[columns.clamp_max(len(run) - 1)] for run in runs])


def _block_places(groups: list[list[_Document]], distinct: int) -> Tensor:
    places = torch.empty(distinct, dtype=torch.int64)
    start = 0
    for group in groups:
        width = max(len(document.queries) for document in group)
        for document in group:
            places[document.queries] = torch.arange(start, start + len(document.queries))
            start += width
    return places
