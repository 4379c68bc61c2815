"""Draws the learned connections, from the means over the probe batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_train.analysis.report.additions import additions_for
from moe_train.analysis.report.charts import Chart, grid_chart
from moe_train.checkpoint.dynamics import Dynamics
from moe_train.config.model import ModelConfig
from moe_train.config.schema import Config
from moe_train.diagnostics.probes import CONNECTIONS

_STREAMS = ("Queries", "Keys", "Values", "Residual stream")


def connection_charts(dynamics: Dynamics, config: Config) -> Iterator[Chart]:
    model = config.model
    prefix = f"probe/{CONNECTIONS}"
    yield from additions_for(config).connection_charts(dynamics, model)
    if model.connections.kind == "layers":
        by_layer = [dynamics[f"{prefix}layers/{n}"].numpy() for n in range(model.layers)]
        weights = layer_weights(by_layer, model)
        most = float(np.nanmax(np.abs(np.nan_to_num(weights, posinf=0, neginf=0)), initial=1))
        for title, means in zip(_STREAMS, weights, strict=True):
            note = "The mean weight of each source. A plain model has ones on the diagonal alone."
            labels = "source, where 0 is the embedding", "reading layer"
            yield grid_chart(title, note, means, labels, model.layers, (-most, most))


def layer_weights(by_layer: list[NDArray[Any]], model: ModelConfig) -> NDArray[Any]:
    """Return [4, layer, source]: each stream's mean over its heads, or NaN for no such source."""
    by_head = model.connections.mixing == "head"
    widths = [model.heads, model.kv_heads, model.kv_heads] if by_head else [1] * 3
    means = np.full((len(_STREAMS), len(by_layer), len(by_layer)), np.nan)
    for layer, weights in enumerate(by_layer):
        streams = np.split(weights, np.cumsum(widths))
        means[:, layer, : layer + 1] = [stream.mean(0) for stream in streams]
    return means
