"""Makes a torch model of a `ModelSource`: builds it empty, transforms it, places it and fills it.

A run takes the same steps, but its engine does the placing: `trainable_model` in
`starting_point.py` gives it the transformed model, and `fill_engine` fills each rank's shards.
"""

import gc
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.config.schema import Config
from moe_train.engines.engine import Engine
from moe_train.loading.placement import OnDevice, Placement
from moe_train.loading.source import ModelSource
from moe_train.loading.transforms import Recipe, transformed_model
from moe_train.loading.views import AsHeld, Merged
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import cast_parameters
from moe_train.models.initial_weights import fill_from, initialize, plain_name, whole_shards
from moe_train.models.isolation import probe_isolation
from moe_train.records import LazyTensor, Shard

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 15


def materialize(
    source: ModelSource,
    dtype: torch.dtype = torch.float32,
    placement: Placement | None = None,
    *,
    plain: bool = False,
    packed: bool = True,
) -> PreTrainedModel:
    """Return the source's model, frozen, in evaluation mode and on the fused ops.

    No weight is held wider than it is stored, and adapters stay unmerged.

    Args:
        dtype: that the model computes in. Weights that are stored wider are rounded to it.
        placement: by default, all of the model is on the CPU.
        plain: return transformers' own modules instead, trainable, with everything merged into
            weights of `dtype`.
        packed: whether it may be given packed documents. It is then tried on two tiny batches, to
            find the cheapest way to keep those apart.
    """
    placement = placement or OnDevice()
    source.check()
    if plain:
        source = Merged(source)
        model = source.skeleton()
        cast_parameters(model, dtype)
        architecture_of(model.config).equip(model, source.tokenizer)
    else:
        model = transformed_model(Recipe.as_stored(source, dtype=dtype))
    placement.place(model, partial(_fill_tensors, AsHeld(source, model, placement.device)))
    if packed and not plain:
        _probe_isolation(model, placement.device, is_exact=dtype == torch.float32)
    return model


def fill_engine(
    engine: Engine, source: ModelSource, config: Config, beat: Callable[[], None] = lambda: None
) -> None:
    """Fill this rank's shards from a source, and what that lacks from the run's seed.

    Every rank must call it.

    Args:
        beat: called after each tensor, to tell a watchdog that the run is alive.
    """
    shards = _with_progress(engine.weights(), beat)
    held = AsHeld(source, engine.model, engine.ranks.device)
    engine.ranks.on_each(lambda: initialize(engine.model, shards, config, held.tensor))
    _close(source)
    engine.publish_weights()


def collect_dropped() -> None:
    """Give back the memory of models that nothing refers to. Their hooks make cycles."""
    gc.collect()
    torch.cuda.empty_cache()


def _fill_tensors(
    source: ModelSource, tensors: Mapping[str, Tensor], may_map: bool = False
) -> None:
    for shard in _with_progress(list(whole_shards(tensors.items()))):
        tensor = tensors[shard.name]
        stored = source.stored(plain_name(shard.name))
        view = stored.map() if may_map and isinstance(stored, LazyTensor) and stored.map else None
        if view is not None and (view.dtype, view.shape) == (tensor.dtype, tensor.shape):
            tensor.data = view
        else:
            fill_from(shard, stored)
    _close(source)


def _close(source: ModelSource) -> None:
    """Let go of a checkpoint's files, so that deleting them frees their room."""
    if source.checkpoint:
        source.checkpoint.close()


@torch.no_grad()
def _probe_isolation(model: PreTrainedModel, device: torch.device, is_exact: bool) -> None:
    probe_isolation(model, lambda compute, batch: compute(batch.to(device)), exact=is_exact)


def _with_progress(shards: list[Shard], beat: Callable[[], None] = lambda: None) -> Iterator[Shard]:
    """Yield the shards to be filled, and after each tell the watchdog and, at times, the user."""
    total = sum(shard.values.nbytes for shard in shards)
    done = 0
    reported_at = time.monotonic()
    for shard in shards:
        yield shard
        beat()
        done += shard.values.nbytes
        if time.monotonic() - reported_at >= _REPORT_SECONDS:
            logger.info("loading the weights: %.0f%%", 100 * done / total)
            reported_at = time.monotonic()
