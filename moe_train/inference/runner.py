"""Runs a source's model forward, in the precision that its settings name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from transformers import PreTrainedModel

from moe_train.config.schema import Config
from moe_train.engines.distributed.ranks import local_device
from moe_train.inference.loaded_source import LoadedSource
from moe_train.loading.materialization import materialize
from moe_train.loading.placement import Placement
from moe_train.loading.source import ModelSource
from moe_train.models.components import working_dtype
from moe_train.models.hf.delta_net import fuse_delta_nets
from moe_train.models.hf.layer import adopt_layers
from moe_train.models.hf.norms import fuse_norms
from moe_train.models.isolation import probe_isolation
from moe_train.patching import borrowed
from moe_train.records import DTYPES, Batch
from moe_train.training.attention import choose_attention

T = TypeVar("T")


class Runner(NamedTuple):
    model: PreTrainedModel
    autocast_dtype: torch.dtype | None = None  # for weights in fp32 under mixed precision

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Surround calls of the model, which then have its precision and need no gradients."""
        dtype = self.autocast_dtype
        is_mixed = dtype is not None
        with (
            torch.no_grad(),
            torch.autocast(self.device.type, dtype, is_mixed, cache_enabled=False),
        ):
            yield

    def observe(self, compute: Callable[[Batch], T], batch: Batch) -> T:
        with self.computing():
            return compute(batch.to(self.device))


@contextmanager
def running(source: ModelSource, config: Config, packed: bool = True) -> Iterator[Runner]:
    """Yield a runner of a new model or, for a loaded one, of that model until it is put back.

    Args:
        config: as `settings_for` gives it.
        packed: as for `materialize`.
    """
    dtype = DTYPES[config.train.precision]
    if isinstance(source, LoadedSource):
        with borrowed(source.model):
            if source.record and source.record.is_merged:  # and so has transformers' own modules
                if not source.record.source.is_taken_for_dense:
                    adopt_layers(source.model)
                fuse_norms(source.model)
                fuse_delta_nets(source.model)
            runner = _runner(source.model.eval(), dtype)
            if packed:
                is_exact = dtype == torch.float32 and source.model.dtype == torch.float32
                probe_isolation(runner.model, runner.observe, is_exact)
            yield runner
        return
    device = local_device()
    # A run's weights are held as in training, so that it gives the loss that it logged.
    held_in = torch.float32 if source.checkpoint else dtype
    placement = Placement(device, config.model.offload, is_brief=True)
    model = materialize(source, held_in, placement, packed=packed)
    choose_attention(model, config, device)
    yield _runner(model, dtype)


def _runner(model: PreTrainedModel, dtype: torch.dtype) -> Runner:
    is_mixed = dtype != torch.float32 and working_dtype(model) == torch.float32
    return Runner(model, dtype if is_mixed else None)
