"""The sections of scores: perplexity, recall, salience and benchmarks."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from pretrain.config.run import flattened
from pretrain.config.task_names import HARNESS
from pretrain.evaluation.formatting import number, with_interval
from pretrain.evaluation.intervals import Estimate
from pretrain.runs.evaluations import COSTS, Variant, may_be_wrong
from pretrain.runs.rows import Row

from .figures import Line, heat_maps, lines, tokens
from .history import Key
from .page import MISSING, Page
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


def keys_of(groups: Sequence[Group]) -> list[Key]:
    """The keys of all the groups' last results, sorted."""
    found = {key for group in groups for run in group.runs for key in run.results}
    return sorted(found, key=lambda key: (key.task, key.length or 0, _order(key.variant)))


def scored_tasks(groups: Sequence[Group]) -> list[str]:
    """The tasks that any group has a score of, in the order of the sections."""
    tasks = dict.fromkeys(key.task for key in keys_of(groups) if any(x.rows(key) for x in groups))
    return [task for kind in _SECTIONS for task in tasks if kind_of(task) == kind]


def named_entries(groups: Sequence[Group], keys: Sequence[Key]) -> list[tuple[str, Group, Variant]]:
    """A table's rows: each group with each of its variants, or with one if it has no result."""
    variants = sorted({key.variant for key in keys}, key=_order) or [Variant()]
    entries = []
    for group in groups:
        own = {key.variant for key in keys if any(key in run.results for run in group.runs)}
        entries += [(group, x) for x in variants if x in own] or [(group, variants[0])]
    is_greedy = all(x.decoder == "greedy" for x in variants)  # which then goes without saying
    labels = {x: str(x._replace(decoder="") if is_greedy else x) for x in variants}
    return [(", ".join(filter(None, (x.name, labels[y]))), x, y) for x, y in entries]


def score_text(group: Group, key: Key) -> str:
    estimate = group.estimate(key)
    step = _step_text(group) if estimate["seeds"] else ""
    return with_interval(estimate) + _seeds_text(estimate, group) + step


def difference_text(baseline: Baseline, group: Group, key: Key, keys: Sequence[Key]) -> str:
    against = baseline.key_for(group, key, keys)
    if not against or not (found := baseline.difference(group, key, against)):
        return ""
    text = signed_text(found, group, is_ratio=kind_of(key.task) == "perplexity") + _step_text(group)
    return text if "sample" in found["paired_by"] else f"{text} (not by sample)"


def signed_text(difference: Row, group: Group, is_ratio: bool = False) -> str:
    sign = "×" if is_ratio else "+" * (difference["score"] > 0)
    return sign + with_interval(difference) + _seeds_text(difference, group)


def add_scores(page: Page, groups: Sequence[Group], baseline: Baseline) -> None:
    keys, scored = keys_of(groups), scored_tasks(groups)
    for kind, (title, meaning) in _SECTIONS.items():
        page.section(title)
        tasks = [task for task in scored if kind_of(task) == kind]
        for task in tasks:
            if tasks != [kind]:
                page.heading(task)
            own = [key for key in keys if key.task == task]
            score = "chance of the answer, %" if task.endswith(":likelihood") else meaning
            _add_task(page, groups, baseline, own, score)
            _add_by_step(page, groups, own, score)
    cells = [(group, key) for key in keys for group in groups]
    rows = [[x.label, *key, *(x.estimate(key) | x.cost(key)).values()] for x, key in cells]
    page.csv("results", [*_ROW_HEAD, *Estimate._fields, "seeds", *COSTS], rows)
    rows = [[x.label, *key, n, *y.values()] for x, key in cells for n, y in x.by_step(key).items()]
    page.csv("steps", [*_ROW_HEAD, "step", *Estimate._fields, "seeds"], rows)
    rows = [
        [run.name, *key, *entry]
        for run in (run for group in groups for run in group.runs)
        for key, row in run.results.items()
        for entry in flattened({name: row[name] for name in _DETAILS if name in row}).items()
    ]
    page.csv("details", [*_ROW_HEAD, "measure", "value"], rows)


def _add_task(
    page: Page, groups: Sequence[Group], baseline: Baseline, keys: list[Key], meaning: str
) -> None:
    """Add the figures and tables of one task's scores by length, position and depth."""
    task, lengths = keys[0].task, list(dict.fromkeys(key.length for key in keys))
    variants = list(dict.fromkeys(key.variant for key in keys))
    entries = [
        (x, y, [Key(task, n, z) for n in lengths]) for x, y, z in named_entries(groups, keys)
    ]
    marks = [group.train_length for group in groups if group.train_length]

    def table(cell: Callable[[Group, Key], str]) -> None:
        rows = [[name, *(cell(group, key) for key in own)] for name, group, own in entries]
        page.table(["", *(tokens(length) or "score" for length in lengths)], rows)

    every = (row for group in groups for row in _rows(group, keys))
    depths = sorted({x for row in every for x in row.get("by_depth", ())}, key=float)
    by_length, by_position, by_depth, examples = [], [], {}, []
    for name, group, own in entries:
        colour, dash = _colour(groups, group), variants.index(own[0].variant)
        line, rows = Line(name + _step_text(group), {}, colour, dash), list(map(group.rows, own))
        found = {key.length: group.estimate(key) for key in own if key.length}
        if any(x["seeds"] for x in found.values()):
            points = {n: math.nan if x["score"] is None else x["score"] for n, x in found.items()}
            by_length.append(line._replace(points=points, band=_band(found)))
        if positions := _averaged(next(filter(None, reversed(rows)), []), "by_position"):
            by_position.append(line._replace(points={int(x): y for x, y in positions.items()}))
        if any(grid := [_averaged(x, "by_depth") for x in rows]):
            by_depth[line.label] = [[x.get(y, math.nan) for x in grid] for y in depths]
        if rows[-1] and (x := rows[-1][0].get("example")):
            examples.append([name, f"…{x['prompt']}", ", ".join(x["answers"]), str(x["output"])])

    if by_length and len(lengths) > 1:
        figure = lines(by_length, "length in tokens", meaning, log=_is_log(task), marks=marks)
        page.figure(task, figure)
    table(score_text)
    kind = "ratios to" if task == "perplexity" else "differences from"
    with page.folded(f"Paired {kind} {baseline.name_in(keys)}", is_open=True):
        table(lambda group, key: difference_text(baseline, group, key, keys))
    for text in _notes(groups, keys):
        page.note(text)
    with page.folded("The gold token's median rank"):
        table(lambda group, key: _detail(group.rows(key), "median_rank"))
    with page.folded("The answer's log-probability"):
        table(lambda group, key: _detail(group.rows(key), "log_probability"))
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


def _notes(groups: Sequence[Group], keys: list[Key]) -> Iterator[str]:
    every = [row for group in groups for row in _rows(group, keys)]
    if chances := {row["length"]: row["chance"] for row in every if "chance" in row}:
        levels = ", ".join(f"{chances[n]:.1f} at {tokens(n)}" for n in sorted(chances))
        yield f"Chance, the best guess that ignores the key, is {levels}."
    if len({(row.get("basis"), row.get("fewshot_seed")) for row in every}) > 1:
        yield "Take care: these were not all measured on the same text."
    if old := [x.name for x in groups if any(map(may_be_wrong, _rows(x, keys)))]:
        yield (
            f"Take care: the scores of {', '.join(old)} are in an older format, and may be wrong. "
            "Run that `pretrain eval` again."
        )
    yield from dict.fromkeys(f"Missing: {row['missing']}." for row in every if "missing" in row)


def _rows(group: Group, keys: list[Key]) -> list[Row]:
    return [row for run in group.runs for key in keys if (row := run.results.get(key))]


def _add_by_step(page: Page, groups: Sequence[Group], keys: list[Key], meaning: str) -> None:
    """Plot scores over training: one figure for a single run, or else one for each length."""
    task, variants = keys[0].task, list(dict.fromkeys(key.variant for key in keys))
    lengths = list(dict.fromkeys(key.length for key in keys))
    found = [(x, key, steps) for key in keys for x in groups if len(steps := x.by_step(key)) > 1]
    is_alone = len({group.label for group, _, _ in found}) == 1
    figures: dict[str, list[Line]] = defaultdict(list)
    for group, (_, length, variant), estimates in found:
        words = (group.name, tokens(length), str(variant) * (variants != [Variant()]))
        label, dash = ", ".join(filter(None, words)), variants.index(variant)
        colour = lengths.index(length) if is_alone else _colour(groups, group)
        points = {step: x["score"] for step, x in estimates.items()}
        name = task if is_alone or not length else f"{task} at {tokens(length)}"
        figures[name].append(Line(label, points, colour, dash, _band(estimates)))
    for name, series in figures.items():
        page.figure(f"{name} by step", lines(series, "step", meaning or "score", log=_is_log(task)))


def _order(variant: Variant) -> tuple[bool, str]:
    return variant != Variant(), str(variant)


def _band(points: dict[int, Row]) -> dict[int, tuple[float, float]]:
    return {n: ends for n, x in points.items() if None not in (ends := (x["low"], x["high"]))}


def _is_log(task: str) -> bool:
    return task == "perplexity" or task.endswith(":likelihood")


def _colour(groups: Sequence[Group], group: Group) -> int:
    return [x.label for x in groups].index(group.label)


def _step_text(group: Group) -> str:
    """The evaluated step as a suffix, unless the scores are known to be of the finished model."""
    steps = (x.step for x in group.runs if x.step is not None and (x.is_stale or not x.end))
    return next((f" (step {step:,})" for step in steps), "")


def _seeds_text(estimate: Row, group: Group) -> str:
    short = 0 < estimate["seeds"] < len(group.runs)
    return short * f" ({estimate['seeds']} of {len(group.runs)} seeds)"


def _gain(group: Group, key: Key) -> str:
    if gains := [Estimate(**row["gain"]) for row in group.rows(key) if "gain" in row]:
        return with_interval(mean_gain(key.task, gains)._asdict())
    return "" if key.variant.decoder in ("greedy", "sampled") else MISSING


def _detail(rows: list[Row], name: str) -> str:
    values = [row[name] for row in rows if row.get(name) is not None]
    return number(statistics.fmean(values)) if rows and len(values) == len(rows) else MISSING


def _averaged(rows: list[Row], name: str) -> dict[str, float]:
    """The seeds' mean of each entry of `row[name]` that all of them have."""
    first = rows[0].get(name, ()) if rows else ()
    shared = (x for x in first if all(x in row[name] for row in rows))
    return {x: statistics.fmean(row[name][x] for row in rows) for x in shared}
