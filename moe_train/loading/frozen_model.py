"""The former way to a frozen model, for the callers that still have a `SavedModel`."""

from typing import Any

import torch
from transformers import PreTrainedModel

from moe_train.loading.materialization import collect_dropped, materialize
from moe_train.loading.opening import open_source
from moe_train.loading.placement import OnDevice, StreamedIfLarge
from moe_train.loading.source import ModelSource

__all__ = ["collect_dropped", "frozen_model"]


def frozen_model(saved: Any, device: torch.device, may_stream: bool = False) -> PreTrainedModel:
    source = saved if isinstance(saved, ModelSource) else open_source(saved.name)
    return materialize(source, placement=(StreamedIfLarge if may_stream else OnDevice)(device))
