"""Makes a torch model of a `ModelSource`: builds it empty, transforms it, places it and fills it.

A run takes the same steps, but its engine does the placing: `trainable_model` in
`starting_point.py` gives it the transformed model, and `fill_engine` fills each rank's shards.
"""

import gc
from collections.abc import Callable, Iterable, Iterator

import torch
from transformers import PreTrainedModel

from moe_train.config.schema import Config
from moe_train.engines.engine import Engine
from moe_train.loading.placement import Placement
from moe_train.loading.source import ModelSource
from moe_train.loading.transforms import Recipe, transformed_model
from moe_train.loading.views import AsHeld, Merged
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import cast_parameters, own_tensors
from moe_train.models.initial_weights import fill_from, initialize, plain_name, whole_shards
from moe_train.models.isolation import probe_isolation
from moe_train.offload.lender import lent_names
from moe_train.progress import byte_progress
from moe_train.records import Shard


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
        placement: by default, the model has its own copy of every weight, on the CPU.
        plain: return transformers' own modules instead, trainable, with everything merged into
            weights of `dtype`. Those cannot be offloaded.
        packed: whether it may be given packed documents. It is then tried on two tiny batches, to
            find the cheapest way to keep those apart.
    """
    placement = placement or Placement()
    device = torch.device(placement.device)
    source.check()
    if plain:
        source = Merged(source)
        model = source.skeleton()
        cast_parameters(model, dtype)
        architecture_of(model.config).equip(model, source.tokenizer)
    else:
        model = transformed_model(Recipe.as_stored(source, dtype=dtype))
    held = AsHeld(source, model, device)
    placement.place(model, held)
    for shard in _with_progress(_to_fill(model, whole_shards(own_tensors(model).items()))):
        fill_from(shard, held.stored(plain_name(shard.name)))
    _close(source)
    if packed and not plain:
        _probe_isolation(model, device, is_exact=dtype == torch.float32)
    return model


def fill_engine(
    engine: Engine, source: ModelSource, config: Config, beat: Callable[[], None] = lambda: None
) -> None:
    """Fill this rank's shards from a source, and what that lacks from the run's seed.

    Every rank must call it. Weights that a lender provides stay as they are.

    Args:
        beat: called after each tensor, to tell a watchdog that the run is alive.
    """
    shards = _with_progress(_to_fill(engine.model, engine.weights()), beat)
    held = AsHeld(source, engine.model, engine.ranks.device)
    engine.ranks.on_each(lambda: initialize(engine.model, shards, config, held.tensor))
    _close(source)
    engine.publish_weights()


def collect_dropped() -> None:
    """Give back the memory of models that nothing refers to. Their hooks make cycles."""
    gc.collect()
    torch.cuda.empty_cache()


def _to_fill(model: PreTrainedModel, shards: Iterable[Shard]) -> list[Shard]:
    lent = lent_names(model)
    return [shard for shard in shards if shard.name not in lent]


def _close(source: ModelSource) -> None:
    """Let go of a checkpoint's files, so that deleting them frees their room."""
    if source.checkpoint:
        source.checkpoint.close()


@torch.no_grad()
def _probe_isolation(model: PreTrainedModel, device: torch.device, is_exact: bool) -> None:
    probe_isolation(model, lambda compute, batch: compute(batch.to(device)), exact=is_exact)


def _with_progress(shards: list[Shard], beat: Callable[[], None] = lambda: None) -> Iterator[Shard]:
    """Yield the shards to be filled, and after each tell the watchdog and the user."""
    with byte_progress(
        "loading the weights", sum(shard.values.nbytes for shard in shards)
    ) as advance:
        for shard in shards:
            yield shard
            beat()
            advance(shard.values.nbytes)
