"""The sections that come from the runs' metrics."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pretrain.evaluation.formatting import cost_text, number

from .curves import Curve
from .figures import Line, heat_maps, lines, wrapped
from .names import as_text, differing, encoding_of
from .page import Page
from .paired import Baseline
from .runs import Group

_LOSSES = ("loss", "validation_loss")
_GATES = {
    "mean": "query gate g",
    "rate": "rate of decay",
    "off": "share of queries with the decay off",
    "landmarks": "share of keys that are landmarks",
    "forget": "forget gate f",
}


def add_overview(page: Page, groups: Sequence[Group]) -> None:
    page.section("Runs and speed")
    header = ["", "encoding", "seeds", "evaluated step", "training length", "loss"]
    header += ["validation loss", "tokens/s", "pairs computed"]
    rows: list[list[Any]] = [
        [
            group.name,
            _encoding(group.runs[0].settings),
            len(group.runs),
            group.step,
            group.train_length,
            *(_last(group, metric) for metric in _LOSSES),
            _median(list(group.curve("tokens_per_second").values())),
            _last(group, "pairs"),
        ]
        for group in groups
    ]
    page.csv("runs", ["run", *header[1:]], rows)
    page.table(header, [[*map(_text, row[:-1]), cost_text("pairs", row[-1])] for row in rows])
    if any(run.curves for group in groups for run in group.runs):
        page.note(
            "Losses are the means of the last 0.25% of the steps. Pairs are the share of the "
            "causal triangle that attention computed at the end of training. Whole tiles make it "
            "over 100% at short lengths."
        )
    trained = [group for group in groups if group.runs[0].settings]
    columns = differing([group.runs[0].settings for group in trained])
    with page.folded("All the settings that differ"):
        values = [
            [x.name, *(as_text(y[n]) for y in columns.values())] for n, x in enumerate(trained)
        ]
        page.table(["", *columns], values)
    with page.folded("Folders"):
        page.table(["", "folders"], [[x.name, "\n".join(y.name for y in x.runs)] for x in trained])
    folders = [[x.name, run.seed, str(run.folder)] for x in groups for run in x.runs]
    page.csv("names", ["run", "seed", "folder"], folders)


def add_curves(page: Page, groups: Sequence[Group], baseline: Baseline) -> None:
    page.section("Training")
    means, extremes = [], []
    for metric in _LOSSES:
        words = metric.replace("_", " ")
        found = _lines(groups, [group.full_curve(metric) for group in groups])
        for line in found:
            means += [[line.label, metric, *point] for point in line.points.items()]
            extremes += [[line.label, metric, *point] for point in (line.extremes or {}).items()]
        if found:
            page.figure(metric, lines(found, "step", f"{words}, nats a token"))
        paired = [None if x is baseline.group else baseline.curve(x, metric) for x in groups]
        if series := [x._replace(extremes=None) for x in _lines(groups, paired)]:
            figure = lines(series, "step", f"difference in {words}")
            figure.axes[0].set_title(wrapped(f"Paired with {baseline.group.name}", 56), fontsize=10)
            figure.axes[0].axhline(0, color="grey", linewidth=1)
            page.figure(f"{metric} difference", figure)
    if extremes:
        page.note(
            "A line is the mean over a stretch of steps. The pale one behind it joins the lowest "
            "and highest single steps of any seed, so that spikes show."
        )
    page.csv("curves", ["run", "metric", "step", "value"], means)
    page.csv("extremes", ["run", "metric", "step", "value"], extremes)


def add_gates(page: Page, groups: Sequence[Group]) -> None:
    page.section("Gates over training")
    for statistic, meaning in _GATES.items():
        page.heading(meaning[0].upper() + meaning[1:])
        if found := _lines(groups, [group.full_curve(f"gates/{statistic}") for group in groups]):
            figure = lines(found, "step", "mean over layers and heads")
            page.figure(f"gates {statistic}", figure)
        heads = {group.name: group.full_curve(f"heads/{statistic}") for group in groups}
        if panels := {name: x.values[:, -1].mean(0) for name, x in heads.items() if x}:
            figure = heat_maps(panels, "head", "layer", "at the end")
            page.figure(f"gates {statistic} by head", figure)
    if next(_by_head(groups), None):
        page.csv("gates", ["run", "statistic", "layer", "head", "step", "value"], _by_head(groups))


def _lines(groups: Sequence[Group], curves: Sequence[Curve | None]) -> list[Line]:
    """A line for each group that has a curve."""
    return [
        Line(group.name, curve.means(), colour, extremes=curve.extremes())
        for colour, (group, curve) in enumerate(zip(groups, curves, strict=True))
        if curve
    ]


def _by_head(groups: Sequence[Group]) -> Iterator[list[Any]]:
    for statistic in _GATES:
        for group in groups:
            if curve := group.full_curve(f"heads/{statistic}"):
                steps, means = curve.steps.tolist(), curve.values.mean(0)
                for layer, head in np.ndindex(means.shape[1:]):
                    for step, value in zip(steps, means[:, layer, head].tolist(), strict=True):
                        if not math.isnan(value):
                            yield [group.name, statistic, layer, head, step, value]


def _encoding(settings: dict[str, Any]) -> str | None:
    if not settings:
        return None
    name, scale = encoding_of(settings), settings.get("model.length_scale", "none")
    return name if scale == "none" else f"{name}, length scale {scale}"


def _last(group: Group, metric: str) -> float | None:
    return next(reversed(group.curve(metric).values()), None)


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else number(value)


def _median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None
