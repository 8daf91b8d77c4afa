"""The section on what attention does: entropy, the needle, reach, maps and coloured text."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from pretrain.runs.evaluations import Variant
from pretrain.runs.rows import Row

from .entries import keys_of
from .figures import Line, heat_maps, lines, tokens
from .page import Page
from .runs import Group
from .seeds import kind_of

_BY_HEAD = {
    "entropy": "attention entropy, nats",
    "needle_mass": "the last query's attention on the needle",
    "reach": "median reach, tokens",
    "pairs": "share of pairs computed",
}
_COLOURS = {
    "off": "the share of heads in which it turns the decay off",
    "gate": "its query gate g",
    "landmark": "how far it shields itself from the decay, as a landmark",
}
_MOST_MAPS = 8


def add_inside(page: Page, groups: Sequence[Group]) -> None:
    page.section("Inside attention")
    keys, table = [key for key in keys_of(groups) if kind_of(key.task) == "inside"], []
    for task, variant in dict.fromkeys((key.task, key.variant) for key in keys):
        own = [key for key in keys if (key.task, key.variant) == (task, variant)]
        longest = {
            n: rows for n, group in enumerate(groups) for key in own if (rows := group.rows(key))
        }
        title = task if variant == Variant() else f"{task}, {variant}"
        page.heading(title)
        for name, meaning in _BY_HEAD.items():
            series = []
            for n, rows in longest.items():
                if name in rows[0]:
                    values = np.mean([np.array(row[name], float) for row in rows], 0)
                    label = f"{groups[n].name} at {tokens(rows[0]['length'])}"
                    series.append(Line(label, dict(enumerate(values.mean(1))), n))
                    place = [groups[n].name, title, rows[0]["length"], name]
                    table += [[*place, *index, float(x)] for index, x in np.ndenumerate(values)]
            if series:
                page.figure(f"{title} {name}", lines(series, "layer", meaning))
        for n, (row, *_) in longest.items():
            with page.folded(f"{groups[n].name}: one prompt of {tokens(row['length'])} tokens"):
                _pictures(page, f"{title} {groups[n].name}", row)
    if table:
        page.csv("inside", ["run", "task", "length", "measure", "layer", "head", "value"], table)


def _pictures(page: Page, name: str, row: Row) -> None:
    if maps := row.get("maps"):
        layers = np.unique(np.linspace(0, len(maps) - 1, _MOST_MAPS).round().astype(int))
        panels = {f"layer {layer}": np.sqrt(np.array(maps[layer], float)) for layer in layers}
        axis = f"in {len(maps[0])} parts"
        page.figure(
            f"maps {name}",
            heat_maps(panels, f"key, {axis}", f"query, {axis}", "√ of the attention", most=1),
        )
    by_token = row.get("tokens", {})
    measures = [x for x in by_token if x not in ("place", "text")]
    for measure in (x for x in _COLOURS if any(by_token.get(x, ()))):
        values = np.array(by_token[measure], float)
        low, high = values.min(), values.max()
        page.note(
            f"Each token by {_COLOURS[measure]}: white is {low:.3g}, orange {high:.3g}. "
            "Hover for its figures."
        )
        pieces = []
        for n, (before, place) in enumerate(pairwise([-1, *by_token["place"]])):
            title = ", ".join([f"token {place}", *(f"{x} {by_token[x][n]:g}" for x in measures)])
            pieces += [(" […] ", 0.0, "")] * (place > before + 1)
            pieces.append((by_token["text"][n], (values[n] - low) / (high - low or 1), title))
        page.coloured(pieces)
