"""The sections of scores: perplexity, recall, salience and benchmarks."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from matplotlib.figure import Figure

from pretrain.config.run import flattened
from pretrain.config.task_names import HARNESS
from pretrain.evaluation.formatting import number
from pretrain.evaluation.intervals import Estimate
from pretrain.runs.evaluations import COSTS, may_be_wrong
from pretrain.runs.rows import Row

from .cells import difference_text, score_text, signed_text, step_text
from .chance import chance_by_length, not_learned_notes
from .entries import Entry, entries_of, keys_of
from .figures import Line, heat_maps, lines, tokens
from .history import Key
from .page import Page
from .paired import Baseline
from .runs import Group
from .seeds import kind_of, mean_gain

_DETAILS = (
    *("gain", "median_rank", "top_8", "log_probability", "by_depth", "by_position"),
    *("questions", "chance", "documents"),
)
_SECTIONS = {  # the kind of task: a title, and what its score is
    "recall": ("Recall", "score, 0 to 100"),
    "perplexity": ("Perplexity", "perplexity of the same last tokens"),
    "salience": ("Salience", "salience S(L)"),
    HARNESS: ("Benchmarks", ""),
}
_ROW_HEAD = ("run", "task", "length", "decoder")


def scored_tasks(groups: Sequence[Group]) -> list[str]:
    """The tasks that any group has a score of, in the order of the sections."""
    tasks = dict.fromkeys(key.task for key in keys_of(groups) if any(x.rows(key) for x in groups))
    return [task for kind in _SECTIONS for task in tasks if kind_of(task) == kind]


def add_scores(page: Page, groups: Sequence[Group], baseline: Baseline) -> None:
    keys, scored = keys_of(groups), scored_tasks(groups)
    for kind, (title, meaning) in _SECTIONS.items():
        page.section(title)
        tasks = [task for task in scored if kind_of(task) == kind]
        for task in tasks:
            if tasks != [kind]:
                page.heading(task)
            own = [key for key in keys if key.task == task]
            score = "likelihood of the answer, %" if task.endswith(":likelihood") else meaning
            _add_task(page, groups, baseline, own, score)
            _add_by_step(page, groups, own, score)
    cells = [(group, key) for key in keys for group in groups if group.was_asked(key)]
    header = [*_ROW_HEAD, "step", *Estimate._fields, "seeds"]
    rows = [[x.name, *y, x.step, *(x.estimate(y) | x.cost(y)).values()] for x, y in cells]
    page.csv("results", [*header, *COSTS], rows)
    cells = [(group, key) for key in keys for group in groups]  # an earlier step may have more
    rows = [[x.name, *key, n, *y.values()] for x, key in cells for n, y in x.by_step(key).items()]
    page.csv("steps", header, rows)
    rows = [
        [group.name, *key, run.step, run.seed, *detail]
        for group in groups
        for run in group.runs
        for key, row in run.results.items()
        for detail in flattened({name: row[name] for name in _DETAILS if name in row}).items()
    ]
    page.csv("details", [*_ROW_HEAD, "step", "seed", "measure", "value"], rows)


def _add_task(
    page: Page, groups: Sequence[Group], baseline: Baseline, keys: list[Key], meaning: str
) -> None:
    """Add the figures and tables of one task's scores by length, position and depth."""
    task, lengths = keys[0].task, list(dict.fromkeys(key.length for key in keys))
    entries = [(x, [x.key(task, n) for n in lengths]) for x in entries_of(groups, keys)]
    marks = [group.train_length for group in groups if group.train_length]

    def table(cell: Callable[[Entry, Key], str]) -> None:
        rows = [[entry.name, *(cell(entry, key) for key in own)] for entry, own in entries]
        page.table(["", *(tokens(length) or "score" for length in lengths)], rows)

    every = (row for group in groups for row in _rows(group, keys))
    depths = sorted({x for row in every for x in row.get("by_depth", ())}, key=float)
    by_length, by_position, by_depth, examples = [], [], {}, []
    for line, (entry, own) in zip(_styles(groups, keys), entries, strict=True):
        group, rows = entry.group, list(map(entry.group.rows, own))
        line = line._replace(label=line.label + step_text(group))
        found = {x.length: group.estimate(x) for x in own if x.length and group.was_asked(x)}
        if any(x["seeds"] for x in found.values()):
            points = {n: math.nan if x["score"] is None else x["score"] for n, x in found.items()}
            by_length.append(line._replace(points=points, band=_band(found)))
        if positions := _averaged(next(filter(None, reversed(rows)), []), "by_position"):
            by_position.append(line._replace(points={int(x): y for x, y in positions.items()}))
        if any(grid := [_averaged(x, "by_depth") for x in rows]):
            by_depth[line.label] = [[x.get(y, math.nan) for x in grid] for y in depths]
        if rows[-1] and (x := rows[-1][0].get("example")):
            answers = ", ".join(x["answers"])
            examples.append([entry.name, f"…{x['prompt']}", answers, str(x["output"])])

    chance = chance_by_length(groups, keys)
    if by_length and len(lengths) > 1:
        figure = _plot(task, by_length, "length in tokens", meaning, marks=marks, chance=chance)
        page.figure(task, figure)
    table(score_text)
    for text in _warnings(groups, keys):
        page.warning(text)
    for text in _notes(groups, keys, chance):
        page.note(text)
    kind = "ratios to" if task == "perplexity" else "differences from"
    with page.folded(f"Paired {kind} {baseline.name_in(keys)}", is_open=True):
        table(lambda entry, key: difference_text(baseline, entry, key, keys))
    with page.folded("The gold token's median rank"):
        table(lambda entry, key: _detail(entry.group.rows(key), "median_rank"))
    with page.folded("The answer's log-probability"):
        table(lambda entry, key: _detail(entry.group.rows(key), "log_probability"))
    with page.folded("The paired gain over greedy decoding"):
        table(_gain)
    if by_position:
        figure = lines(by_position, "position, up to", "perplexity", log=True, marks=marks)
        page.figure(f"{task} by position", figure)
    if by_depth:
        ticks = (list(map(tokens, lengths)), [f"{float(depth):.0%}" for depth in depths])
        most = None if task.endswith(":likelihood") else 100
        figure = heat_maps(by_depth, "length", "depth", meaning, ticks=ticks, most=most)
        page.figure(f"{task} by depth", figure)
    with page.folded("An example"):
        page.table(["", "prompt", "answers", "output"], examples)


def _styles(groups: Sequence[Group], keys: list[Key]) -> list[Line]:
    """An empty line for each of `entries_of`: a colour for the group, a dash for the variant."""
    return [
        Line(entry.name, {}, colour, dash)
        for colour, group in enumerate(groups)
        for dash, entry in enumerate(entries_of([group], keys))
    ]


def _plot(task: str, series: list[Line], x: str, y: str, **options: Any) -> Figure:
    is_log = task == "perplexity" or task.endswith(":likelihood")
    figure = lines(series, x, y, log=is_log, **options)
    if kind_of(task) == "recall" and not is_log:  # or noise around chance would fill the figure
        figure.axes[0].set_ylim(-3, 103)
    return figure


def _warnings(groups: Sequence[Group], keys: list[Key]) -> Iterator[str]:
    yield from not_learned_notes(groups, keys[0].task)
    every = [row for group in groups for row in _rows(group, keys)]
    if len({(row.get("basis"), row.get("fewshot_seed")) for row in every}) > 1:
        yield "these were not all measured on the same text."
    if old := [x.name for x in groups if any(map(may_be_wrong, _rows(x, keys)))]:
        yield (
            f"the scores of {', '.join(old)} are in an older format, and may be wrong. "
            "Run that `pretrain eval` again."
        )


def _notes(groups: Sequence[Group], keys: list[Key], chance: dict[int, float]) -> Iterator[str]:
    if chance:
        text = ", ".join(f"{x:.1f} at {tokens(n)}" for n, x in chance.items())
        if len(chance) > 1 and len(same := {f"{x:.1f}" for x in chance.values()}) == 1:
            text = same.pop()
        yield f"Chance, the best guess that ignores the key, is {text}."
    every = (row for group in groups for row in _rows(group, keys))
    yield from dict.fromkeys(f"Missing: {row['missing']}." for row in every if "missing" in row)


def _rows(group: Group, keys: list[Key]) -> list[Row]:
    return [row for run in group.runs for key in keys if (row := run.results.get(key))]


def _add_by_step(page: Page, groups: Sequence[Group], keys: list[Key], meaning: str) -> None:
    """Plot scores over training: one figure for a single run, or else one for each length."""
    task, lengths = keys[0].task, list(dict.fromkeys(key.length for key in keys))
    found = [
        (line, entry.group.name, length, estimates)
        for length in lengths
        for line, entry in zip(_styles(groups, keys), entries_of(groups, keys), strict=True)
        if len(estimates := entry.group.by_step(entry.key(task, length))) > 1
    ]
    is_alone, chance = len({x[1] for x in found}) == 1, chance_by_length(groups, keys)
    figures: dict[int | None, list[Line]] = defaultdict(list)
    for line, _, length, estimates in found:
        label = ", ".join(filter(None, (line.label, tokens(length))))
        colour = lengths.index(length) if is_alone else line.colour
        points = {step: x["score"] for step, x in estimates.items()}
        series = figures[None if is_alone else length]
        series.append(Line(label, points, colour, line.dash, _band(estimates)))
    for length, series in figures.items():
        level = chance.get(length) if length else max(chance.values(), default=None)
        steps = sorted({step for line in series for step in line.points})
        guess = dict.fromkeys(steps, level) if level else None
        name = f"{task} at {tokens(length)}" if length else task
        page.figure(
            f"{name} by step", _plot(task, series, "step", meaning or "score", chance=guess)
        )


def _band(points: dict[int, Row]) -> dict[int, tuple[float, float]]:
    return {n: ends for n, x in points.items() if None not in (ends := (x["low"], x["high"]))}


def _gain(entry: Entry, key: Key) -> str:
    if not (gains := [Estimate(**row["gain"]) for row in entry.group.rows(key) if "gain" in row]):
        return ""
    gain = mean_gain(key.task, gains)._asdict() | {"seeds": len(gains)}
    return signed_text(gain, entry.group, key.task)


def _detail(rows: list[Row], name: str) -> str:
    values = [row[name] for row in rows if row.get(name) is not None]
    return number(statistics.fmean(values)) if rows and len(values) == len(rows) else ""


def _averaged(rows: list[Row], name: str) -> dict[str, float]:
    """The seeds' mean of each entry of `row[name]` that all of them have."""
    first = rows[0].get(name, ()) if rows else ()
    shared = (x for x in first if all(x in row[name] for row in rows))
    return {x: statistics.fmean(row[name][x] for row in rows) for x in shared}
