"""Draws charts as data URIs. No user's text is drawn: it goes in the page's legends, as text."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from moe_train.analysis.report.history import Values

# Okabe and Ito's colours, which the colour-blind can tell apart, then more.
PALETTE = [
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#6a51a3",
    "#8c6d31",
    "#444444",
    "#b2b200",
]
ALARM = "#c62828"
_POINTS = 400
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "moe-train",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "grid.color": "#eeeeee",
    "text.usetex": False,
}


class Line(NamedTuple):
    label: str
    color: str
    x: Values
    y: Values
    band: tuple[Values, Values] | None = None
    dots: bool = False


class Chart(NamedTuple):
    title: str
    note: str
    image: str
    legend: list[tuple[str, str]]


def color(number: int) -> str:
    return PALETTE[number % len(PALETTE)]


def shades(count: int) -> list[str]:
    """Return colours for things that have an order, such as layers."""
    if count <= 6:
        return PALETTE[:count]
    ramp = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, count))
    return [matplotlib.colors.to_hex(shade) for shade in ramp]


def thinned(label: str, shade: str, x: Values, y: Values, dots: bool = False) -> Line:
    """Return a line of at most 400 means, in a band of their extremes that keeps every spike."""
    if len(x) <= _POINTS:
        return Line(label, shade, x, y, None, dots)
    starts = np.linspace(0, len(x), _POINTS, endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(x))
    known = np.add.reduceat(np.isfinite(y).astype(int), starts)
    mean = np.add.reduceat(np.nan_to_num(y, posinf=0), starts) / np.where(known, known, np.nan)
    band = np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)
    return Line(label, shade, np.add.reduceat(x, starts) / sizes, mean, band)


def chart(
    title: str,
    note: str,
    lines: Sequence[Line],
    unit: str = "step",
    marks: Sequence[int] = (),
    log: bool = False,
    limits: tuple[float | None, float | None] = (None, None),
    log_x: bool = False,
) -> Chart:
    """Draw the lines, and a dotted mark at each step at which an alarm began."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Attempting to set identical")  # a run of one step
        figure = Figure(figsize=(4.6, 2.7))
        axes = figure.add_axes((0.13, 0.17, 0.84, 0.79))
        for line in lines:
            marker = "o" if line.dots or len(line.x) == 1 else None
            axes.plot(line.x, line.y, color=line.color, linewidth=1.4, marker=marker, markersize=3)
            if line.band:
                axes.fill_between(line.x, *line.band, color=line.color, alpha=0.18, linewidth=0)
        for step in sorted(set(marks))[:20]:
            axes.axvline(step, color=ALARM, linewidth=1, linestyle=":")
        if log and any((line.y > 0).any() for line in lines):
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set(
                major_locator=ticker.LogLocator(subs=(1, 3), numticks=9),
                major_formatter=ticker.FormatStrFormatter("%g"),
                minor_formatter=ticker.NullFormatter(),
            )
        axes.set(xlabel=unit, ylim=limits)
        if log_x:
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        else:
            axes.xaxis.set(
                major_locator=ticker.MaxNLocator(5, integer=unit in ("step", "depth")),
                major_formatter=ticker.EngFormatter(sep=""),
            )
        image = _as_svg(figure)
    legend = [(line.label, line.color) for line in lines if line.label]
    return Chart(title, note, image, legend)


def grid_chart(
    title: str,
    note: str,
    values: Values,
    labels: tuple[str, str],
    units: int,
    limits: tuple[float, float],
) -> Chart:
    """Draw a square matrix, with its sides numbered from 0 to `units` - 1. NaN is left blank."""
    with matplotlib.rc_context(_STYLE | {"axes.grid": False}):
        figure = Figure(figsize=(4.6, 3.8), layout="constrained")
        axes = figure.add_subplot(xlabel=labels[0], ylabel=labels[1])
        shown = axes.imshow(
            values,
            cmap="RdBu_r" if limits[0] < 0 else "viridis",
            vmin=limits[0],
            vmax=limits[1],
            extent=(-0.5, units - 0.5, units - 0.5, -0.5),
            interpolation="none",
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(ticker.MaxNLocator(8, integer=True))
        figure.colorbar(shown)
        return Chart(title, note, _as_svg(figure), [])


def _as_svg(figure: Figure) -> str:
    metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata=metadata)
    return data_uri("svg+xml", buffer.getvalue())


def data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
