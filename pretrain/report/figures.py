"""The two kinds of figure: lines, and heat maps."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

STYLE: Any = {
    "text.parse_math": False,  # a name with dollar signs in it is no formula
    "pdf.fonttype": 42,  # TrueType: publishers refuse the default, Type 3
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_DASHES: Any = ("-", "--", ":", "-.", (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1)))
_WIDTH = 5.6  # inches: the text can be read on a phone, and two figures fit across a page


class Line(NamedTuple):
    label: str
    points: dict[Any, float]
    colour: int  # the same for a group in every figure
    dash: int = 0
    band: dict[Any, tuple[float, float]] | None = None
    extremes: dict[int, float] | None = None  # drawn pale, behind the line


def lines(
    series: Sequence[Line],
    x: str,
    y: str,
    *,
    log: bool = False,
    marks: Sequence[int] | None = None,
    chance: dict[int, float] | None = None,
) -> Figure:
    """Draw a line chart. With `marks`, the training lengths, x is a length in tokens.

    `chance` is the score of a guess at each x.
    """
    lengths, marks = marks is not None, sorted(set(marks or ()))
    labels = [wrapped(line.label, 56) for line in series]
    labels += ["chance"] * bool(chance) + ["training length"] * bool(marks)
    columns = max(1, min(3, 62 // (max(map(len, labels)) + 7)))
    rows = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    figure = Figure(figsize=(_WIDTH, 3.4 + 0.21 * rows), layout="constrained")
    axes, handles = figure.subplots(), []
    for _, points, colour, dash, band, extremes in series:
        shade, marker = f"C{colour % 10}", "os^D"[colour // 10 % 4] if len(points) < 30 else ""
        own = list(points), list(points.values())
        style = _DASHES[dash % len(_DASHES)]
        handles += axes.plot(*own, color=shade, ls=style, marker=marker, markersize=4)
        if extremes:
            pale = list(extremes), list(extremes.values())
            axes.plot(*pale, color=shade, alpha=0.35, linewidth=0.6, zorder=1)
        if band:
            axes.fill_between(
                list(band), *zip(*band.values(), strict=True), color=shade, alpha=0.12, linewidth=0
            )
    if chance:
        guess = list(chance), list(chance.values())
        handles += axes.plot(*guess, color="black", linewidth=1, linestyle=(0, (6, 3)), zorder=3)
    rules = [axes.axvline(mark, color="grey", linewidth=1, linestyle=":") for mark in marks]
    if lengths:
        ticks = sorted({*marks, *(tick for line in series for tick in line.points)})
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, list(map(tokens, ticks)), rotation=45 * (len(ticks) > 10))
        axes.set_xticks([], minor=True)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    values = [value for line in series for value in line.points.values() if value > 0]
    if log and values and max(values) > 10 * min(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    handles, blank = [*handles, *rules[:1]], ["x"] * len(labels)
    legend = figure.legend(handles, blank, loc="outside lower center", ncols=columns, frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # afterwards, or a name that begins with _ would be left out
    return figure


def heat_maps(
    panels: dict[str, Any],
    x: str,
    y: str,
    meaning: str,
    *,
    ticks: tuple[list[str], list[str]] | None = None,
    most: float | None = None,
) -> Figure:
    """Draw a heat map of each [y, x] panel. They share a scale, and NaN is grey."""
    arrays = [np.array(values, float) for values in panels.values()]
    columns = min(4, len(arrays))
    rows = math.ceil(len(arrays) / columns)
    figure = Figure(figsize=(2.5 * columns + 1.4, 2.5 * rows + 0.2), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False).flatten()
    top = most or max(float(np.nan_to_num(array).max()) for array in arrays) or 1
    colours = matplotlib.colormaps["viridis"].with_extremes(bad="#dddddd")
    for axes, title, array in zip(grid, panels, arrays, strict=False):
        image = axes.imshow(
            array, vmin=0, vmax=top, cmap=colours, aspect="auto", interpolation="nearest"
        )
        axes.set(xlabel=x, ylabel=y)
        axes.set_title(wrapped(title, 30), fontsize=9)
        for axis, names in zip((axes.xaxis, axes.yaxis), ticks or (None, None), strict=True):
            if names:
                axis.set_ticks(range(len(names)), names)
            else:
                axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    for axes in grid[len(arrays) :]:
        axes.set_axis_off()
    figure.colorbar(image, ax=list(grid), label=meaning, aspect=20 * rows)
    return figure


def tokens(length: int | None) -> str:
    """Format a length, as in 4K or 1,000."""
    return "" if length is None else f"{length // 1024}K" if length % 1024 == 0 else f"{length:,}"


def wrapped(label: str, width: int) -> str:
    """Break a label into lines. Matplotlib's own wrapping takes dollar signs for a formula."""
    return textwrap.fill(label, width, max_lines=3, placeholder="…")
