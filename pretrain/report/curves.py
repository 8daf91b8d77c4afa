"""Read a run's metrics in one pass, and thin its curves to what a figure can show."""

import functools
import json
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from pretrain.errors import UserError
from pretrain.runs.rows import Row, read_rows

_POINTS = 400  # of a thinned curve
_HEAD_POINTS = 1 << 16  # of all heads' curves together, for one statistic
_KEPT = ("loss", "validation_loss", "tokens_per_second")
_GATE = re.compile(r"gates/layer_(\d{1,5})/head_(\d{1,5})/(\w+)")


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray  # [seeds, steps], or of the heads [seeds, steps, layers, heads]

    def means(self) -> dict[int, float]:
        """The mean over the seeds and over each stretch of steps, by the stretch's last step."""
        return {int(steps[-1]): float(values.mean()) for steps, values in self._stretches()}

    def extremes(self) -> dict[int, float]:
        """The lowest and highest value that any seed had in each stretch, at their own steps.

        They keep the spikes that a mean hides. Empty if no steps were thinned away.
        """
        stretches, found = self._stretches(), {}
        for steps, values in stretches if len(stretches) < len(self.steps) else ():
            found[int(steps[values.min(0).argmin()])] = float(values.min())
            found[int(steps[values.max(0).argmax()])] = float(values.max())
        return dict(sorted(found.items()))

    def _stretches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        stride = max(1, self.steps[-1] // _POINTS)
        cuts = np.flatnonzero(np.diff(-(-self.steps // stride))) + 1
        return list(zip(np.split(self.steps, cuts), np.split(self.values, cuts, 1), strict=True))


def stack_seeds(curves: Sequence[Curve]) -> Curve | None:
    """Combine curves into one with all their seeds, at the steps that all have."""
    if not curves:
        return None
    steps = functools.reduce(np.intersect1d, (curve.steps for curve in curves))
    values = [curve.values[:, np.searchsorted(curve.steps, steps)] for curve in curves]
    return Curve(steps, np.concatenate(values)) if len(steps) else None


def read_curves(path: Path, steps: int) -> tuple[dict[str, Curve], int]:
    """Read the curves of a run of so many `steps`, and the last step that it has trained.

    `pairs` is the mean of the layers, and `gates/STATISTIC` that of all heads. `heads/STATISTIC`
    has each head, and is thinned already: a large model has millions of those values.
    """
    series: dict[str, tuple[array, array]] = defaultdict(lambda: (array("q"), array("d")))
    heads: dict[tuple[str, tuple[int, ...]], _Stretches] = {}
    layout_of, step = functools.lru_cache(16)(_layout), 0

    def add(name: str, value: Any) -> None:
        if isinstance(value, int | float) and math.isfinite(value):
            series[name][0].append(step)
            series[name][1].append(value)

    for row in read_rows(path, _loads):
        if "step" not in row:
            continue
        if type(row["step"]) not in (int, float) or not 0 <= row["step"] < 2**63:
            raise UserError(f"{path}: {row['step']!r:.40} is not a step; remove that line")
        step, (pairs, gates) = int(row["step"]), layout_of(tuple(row))
        for name in _KEPT:
            add(name, row.get(name))
        if pairs:
            add("pairs", _numbers(row, pairs).sum() / len(pairs))
        for statistic, (names, places, shape) in gates.items():
            grid = np.full(shape, np.nan)
            grid[places] = values = _numbers(row, names)
            if (known := np.isfinite(values)).any():
                add(f"gates/{statistic}", values[known].mean())
                stride = max(1, steps // min(_POINTS, max(1, _HEAD_POINTS // grid.size)))
                heads.setdefault((statistic, shape), _Stretches(stride)).add(step, grid)
    curves = {name: _in_order(*points) for name, points in series.items()}
    return curves | {f"heads/{name}": x.curve() for (name, _), x in heads.items()}, step


class _Stretches:
    """Averages a [layers, heads] grid over each `stride` steps."""

    def __init__(self, stride: int) -> None:
        self._stride = stride
        self._totals: dict[int, tuple[int, Any, Any]] = {}  # the last step, the sum and the count

    def add(self, step: int, grid: np.ndarray) -> None:
        stretch, known = -(-step // self._stride), np.isfinite(grid)
        _, total, count = self._totals.get(stretch, (step, 0, 0))
        self._totals[stretch] = step, total + np.where(known, grid, 0), count + known

    def curve(self) -> Curve:
        steps, totals, counts = zip(*self._totals.values(), strict=True)
        with np.errstate(invalid="ignore"):  # a head with no gate stays NaN
            return _in_order(steps, np.divide(totals, counts))


def _loads(line: bytes) -> Any:
    """Parse a line with orjson, for speed, or with json if it has a BOM or a NaN."""
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        return json.loads(line)


def _in_order(steps: Any, values: Any) -> Curve:
    ordered, places = np.unique(steps, return_index=True)
    return Curve(ordered, np.asarray(values)[None, places])


def _layout(names: tuple[str, ...]) -> tuple[list[str], dict[str, Any]]:
    """Pick out of a row's names the pairs, and each gate statistic's names, places and shape."""
    by_statistic: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    for match in filter(None, map(_GATE.fullmatch, names)):
        by_statistic[match[3]][match[0]] = int(match[1]), int(match[2])
    gates = {}
    for statistic, found in by_statistic.items():
        places = np.array(list(found.values()))
        gates[statistic] = list(found), tuple(places.T), tuple(places.max(0) + 1)
    return [name for name in names if name.startswith("pairs/")], gates


def _numbers(row: Row, names: list[str]) -> np.ndarray:
    """The row's values under these names, with NaN for anything that is no number."""
    values = map(row.__getitem__, names)
    return np.array([x if type(x) in (float, int) else math.nan for x in values], float)
