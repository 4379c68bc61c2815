"""Draws each expert's load over time."""

import io
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.image import imsave
from numpy.typing import NDArray

from moe_train.analysis.report.charts import data_uri
from moe_train.tracking.loads import Loads

COLORS = ("#08306b", "#6baed6", "#f7f7f7", "#fc8d59", "#a50f15")
DOUBLINGS = 3  # the scale runs from an eighth of an even share to eight times that
_COLUMNS = 200
_MOST_PIXELS = 3_000_000
_SCALE: dict[str, Any] = {
    "cmap": LinearSegmentedColormap.from_list("load", COLORS),
    "vmin": -DOUBLINGS,
    "vmax": DOUBLINGS,
}


class HeatMaps(NamedTuple):
    loads: Loads
    edges: NDArray[Any]  # the steps between the columns
    levels: NDArray[Any]  # [M, E, columns], in doublings of an even share

    @classmethod
    def of(cls, loads: Loads) -> "HeatMaps":
        """Cut the steps into equal columns, each the mean of its records or else the next one."""
        steps = np.array(loads.records["step"])
        load = loads.records["load"]
        columns = max(1, min(_COLUMNS, int(steps[-1]), _MOST_PIXELS // load[0].size))
        edges = np.linspace(0, steps[-1], columns + 1)
        means = [
            load[start : max(start + 1, stop)].mean(0, dtype=np.float32)
            for start, stop in pairwise(steps.searchsorted(edges, side="right"))
        ]
        levels = np.log2(np.stack(means, -1).clip(2.0**-DOUBLINGS, 2.0**DOUBLINGS))
        return cls(loads, edges, levels)

    def image(self, place: int) -> str:
        """Return one layer's picture as a data URI."""
        buffer = io.BytesIO()
        imsave(buffer, self.levels[place], format="png", **_SCALE)
        return data_uri("png", buffer.getvalue())

    def save(self, path: Path) -> None:
        """Write all the layers in one picture."""
        layers, experts, _ = self.levels.shape
        height = min(40, 2 + layers * max(0.5, experts / 100))
        with matplotlib.rc_context({"text.usetex": False}):
            figure = Figure(figsize=(9, height), layout="constrained")
            axes = figure.add_subplot()
            axes.set(xlabel="step", ylabel="layer, and its experts from the top down")
            extent = 0, self.edges[-1], layers, 0
            rows = self.levels.reshape(layers * experts, -1)
            shown = axes.imshow(
                rows, aspect="auto", interpolation="nearest", extent=extent, **_SCALE
            )
            axes.set_yticks(np.arange(layers) + 0.5, list(map(str, self.loads.layers)))
            axes.hlines(range(1, layers), 0, self.edges[-1], colors="black", linewidth=1)
            figure.colorbar(shown, label="log2 of an expert's load, where 0 is an even share")
            figure.savefig(path, format="png", dpi=100)
