"""The sections of scores: perplexity, recall, salience and benchmarks."""

import math
import statistics
from collections.abc import Callable, Sequence

from pretrain.config.run import flattened
from pretrain.config.task_names import HARNESS
from pretrain.evaluation.formatting import number, with_interval
from pretrain.evaluation.intervals import Estimate, over_seeds
from pretrain.runs.evaluations import may_be_wrong
from pretrain.runs.rows import Row

from .figures import Line, heat_maps, lines, tokens
from .history import Key
from .page import MISSING, Page
from .paired import Baseline
from .runs import Group, kind_of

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
Entry = tuple[Group, str]  # with a decoder: one row of a table, or one line of a figure


def keys_of(groups: Sequence[Group]) -> list[Key]:
    found = {key for group in groups for run in group.runs for key in run.results}
    return sorted(found, key=lambda key: (key[0], key[1] or 0, key[2] != "greedy", key[2]))


def scored_tasks(groups: Sequence[Group]) -> list[str]:
    """In the order of the sections."""
    tasks = dict.fromkeys(key[0] for key in keys_of(groups) if any(x.rows(key) for x in groups))
    return [task for kind in _SECTIONS for task in tasks if kind_of(task) == kind]


def entries_of(groups: Sequence[Group], keys: Sequence[Key]) -> list[Entry]:
    """A group with none of these results has one entry too, which shows them as missing."""
    decoders = sorted({key[2] for key in keys}, key=lambda x: (x != "greedy", x)) or ["greedy"]
    entries = []
    for group in groups:
        own = {key[2] for key in keys if any(key in run.results for run in group.runs)}
        entries += [(group, x) for x in decoders if x in own] or [(group, decoders[0])]
    return entries


def entry_name(group: Group, decoder: str, entries: Sequence[Entry]) -> str:
    """`greedy` is said only beside another decoder, not beside an ablation."""
    if all(x.split()[0] == "greedy" for _, x in entries):
        decoder = decoder.removeprefix("greedy").strip()
    return ", ".join(filter(None, (group.name, decoder)))


def score_text(group: Group, key: Key) -> str:
    estimate = group.estimate(key)
    step = _step_text(group) if estimate["seeds"] else ""
    return with_interval(estimate) + _seeds_text(estimate, group) + step


def difference_text(baseline: Baseline, group: Group, key: Key, keys: Sequence[Key]) -> str:
    against = baseline.key_for(group, key, keys)
    if not against or not (found := baseline.difference(group, key, against)):
        return ""
    text = signed_text(found, group, is_ratio=kind_of(key[0]) == "perplexity") + _step_text(group)
    return text if "sample" in found["paired_by"] else f"{text} (not by sample)"


def signed_text(difference: Row, group: Group, is_ratio: bool = False) -> str:
    sign = "×" if is_ratio else "+" * (difference["score"] > 0)
    return sign + with_interval(difference) + _seeds_text(difference, group)


def scores(page: Page, groups: Sequence[Group], baseline: Baseline) -> None:
    keys, scored = keys_of(groups), scored_tasks(groups)
    for kind, (title, meaning) in _SECTIONS.items():
        page.section(title)
        tasks = [task for task in scored if kind_of(task) == kind]
        for task in tasks:
            if tasks != [kind]:
                page.heading(task)
            own = [key for key in keys if key[0] == task]
            score = "chance of the answer, %" if task.endswith(":likelihood") else meaning
            _task(page, groups, baseline, own, score)
            _by_step(page, groups, own, score)
    rows = [[group.label, *key, *group.estimate(key).values()] for key in keys for group in groups]
    page.csv("results", ["run", "task", "length", "decoder", "score", "low", "high", "seeds"], rows)
    rows = [
        [group.label, *key, step, *estimate.values()]
        for key in keys
        for group in groups
        for step, estimate in group.by_step(key).items()
    ]
    page.csv(
        "steps", ["run", "task", "length", "decoder", "step", "score", "low", "high", "seeds"], rows
    )
    rows = [
        [run.name, *key, *entry]
        for run in (run for group in groups for run in group.runs)
        for key, row in run.results.items()
        for entry in flattened({name: row[name] for name in _DETAILS if name in row}).items()
    ]
    page.csv("details", ["run", "task", "length", "decoder", "measure", "value"], rows)


def _task(
    page: Page, groups: Sequence[Group], baseline: Baseline, keys: list[Key], meaning: str
) -> None:
    task, lengths = keys[0][0], list(dict.fromkeys(key[1] for key in keys))
    decoders, entries = list(dict.fromkeys(key[2] for key in keys)), entries_of(groups, keys)

    def label(group: Group, decoder: str) -> str:
        return entry_name(group, decoder, entries)

    def line(group: Group, decoder: str, points: dict, band: dict | None = None) -> Line:
        colour, name = _colour(groups, group), label(group, decoder) + _step_text(group)
        return Line(name, points, colour, decoders.index(decoder), band)

    def table(cell: Callable[[Group, Key], str]) -> None:
        rows = [[label(*x), *(cell(x[0], (task, n, x[1])) for n in lengths)] for x in entries]
        page.table(["", *(tokens(length) or "score" for length in lengths)], rows)

    series, marks = [], [group.train_length for group in groups if group.train_length]
    for group, decoder in entries:
        found = {n: group.estimate((task, n, decoder)) for n in lengths if n}
        points = {n: math.nan if x["score"] is None else x["score"] for n, x in found.items()}
        if any(x["seeds"] for x in found.values()):
            series.append(line(group, decoder, points, _band(found)))
    if series and len(lengths) > 1:
        log = _is_log(task)
        page.figure(
            task, lines(series, "length in tokens", meaning, lengths=True, log=log, marks=marks)
        )
    table(score_text)
    kind = "ratios to" if task == "perplexity" else "differences from"
    with page.folded(f"Paired {kind} {baseline.name_in(keys)}", is_open=True):
        table(lambda group, key: difference_text(baseline, group, key, keys))

    every = [row for group in groups for row in _rows(group, keys)]
    if chances := {row["length"]: row["chance"] for row in every if "chance" in row}:
        levels = ", ".join(f"{chances[n]:.1f} at {tokens(n)}" for n in sorted(chances))
        page.note(f"Chance, the best guess that ignores the key, is {levels}.")
    if len({(row.get("basis"), row.get("fewshot_seed")) for row in every}) > 1:
        page.note("Take care: these were not all measured on the same text.")
    if old := [x.name for x in groups if any(map(may_be_wrong, _rows(x, keys)))]:
        page.note(
            f"Take care: the scores of {', '.join(old)} are from an earlier release, and may need "
            "correcting. Run that `pretrain eval` again: it redoes only what is wrong."
        )
    for reason in dict.fromkeys(row["missing"] for row in every if "missing" in row):
        page.note(f"Missing: {reason}.")
    details = {
        "median_rank": "The gold token's median rank",
        "log_probability": "The answer's log-probability",
    }
    for name, title in details.items():
        with page.folded(title):
            table(lambda group, key, name=name: _detail(group.rows(key), name))  # type: ignore[misc]
    with page.folded("The paired gain over greedy decoding"):
        table(_gain)

    by_position = [
        line(*entry, {int(x): value for x, value in _averaged(rows, "by_position").items()})
        for entry in entries
        if (
            rows := next(
                filter(None, (entry[0].rows((task, n, entry[1])) for n in lengths[::-1])), []
            )
        )
        and "by_position" in rows[0]
    ]
    if by_position:
        figure = lines(
            by_position, "position, up to", "perplexity", lengths=True, log=True, marks=marks
        )
        page.figure(f"{task} by position", figure)
    if depths := sorted({x for row in every for x in row.get("by_depth", ())}, key=float):
        grids = {
            label(*x) + _step_text(x[0]): [
                _averaged(x[0].rows((task, n, x[1])), "by_depth") for n in lengths
            ]
            for x in entries
        }
        panels = {
            name: [[x.get(depth, math.nan) for x in grid] for depth in depths]
            for name, grid in grids.items()
            if any(grid)
        }
        ticks = (list(map(tokens, lengths)), [f"{float(depth):.0%}" for depth in depths])
        most = None if task.endswith(":likelihood") else 100
        page.figure(
            f"{task} by depth",
            heat_maps(panels, "length", "depth", meaning, ticks=ticks, most=most),
        )
    examples = [
        [label(*x), f"…{example['prompt']}", ", ".join(example["answers"]), str(example["output"])]
        for x in entries
        for row in x[0].rows((task, lengths[-1], x[1]))[:1]
        if (example := row.get("example"))
    ]
    with page.folded("An example"):
        page.table(["", "prompt", "answers", "output"], examples)


def _rows(group: Group, keys: list[Key]) -> list[Row]:
    return [row for run in group.runs for key in keys if (row := run.results.get(key))]


def _by_step(page: Page, groups: Sequence[Group], keys: list[Key], meaning: str) -> None:
    """One run's lengths share a figure. Several runs get one for each length."""
    task, decoders = keys[0][0], list(dict.fromkeys(key[2] for key in keys))
    lengths = list(dict.fromkeys(key[1] for key in keys))
    found = [(group, key, group.by_step(key)) for key in keys for group in groups]
    found = [entry for entry in found if len(entry[2]) > 1]
    is_alone = len({group.label for group, _, _ in found}) == 1
    figures: dict[str, list[Line]] = {}
    for group, (_, length, decoder), estimates in found:
        label = ", ".join(
            filter(None, (group.name, tokens(length), decoder * (decoders != ["greedy"])))
        )
        colour = lengths.index(length) if is_alone else _colour(groups, group)
        points = {step: x["score"] for step, x in estimates.items()}
        name = task if is_alone or not length else f"{task} at {tokens(length)}"
        figures.setdefault(name, []).append(
            Line(label, points, colour, decoders.index(decoder), _band(estimates))
        )
    for name, series in figures.items():
        page.figure(f"{name} by step", lines(series, "step", meaning or "score", log=_is_log(task)))


def _band(estimates: dict[int, Row]) -> dict[int, tuple[float, float]]:
    return {
        n: (x["low"], x["high"]) for n, x in estimates.items() if None not in (x["low"], x["high"])
    }


def _is_log(task: str) -> bool:
    return task == "perplexity" or task.endswith(":likelihood")


def _colour(groups: Sequence[Group], group: Group) -> int:
    return [x.label for x in groups].index(group.label)


def _step_text(group: Group) -> str:
    """Empty if its scores are known to be of the finished model."""
    steps = (x.step for x in group.runs if x.step is not None and (x.is_stale or not x.end))
    return next((f" (step {step:,})" for step in steps), "")


def _seeds_text(estimate: Row, group: Group) -> str:
    short = 0 < estimate["seeds"] < len(group.runs)
    return short * f" ({estimate['seeds']} of {len(group.runs)} seeds)"


def _gain(group: Group, key: Key) -> str:
    gains = [row["gain"] for row in group.rows(key) if "gain" in row]
    if not gains:
        return "" if key[2].startswith(("greedy", "sampled")) else MISSING
    most = 1 if kind_of(key[0]) == "salience" else 100
    return with_interval(over_seeds([Estimate(**gain) for gain in gains], -most, most)._asdict())


def _detail(rows: list[Row], name: str) -> str:
    values = [row.get(name) for row in rows]
    return (
        number(statistics.fmean(x or 0 for x in values))
        if values and None not in values
        else MISSING
    )


def _averaged(rows: list[Row], name: str) -> dict[str, float]:
    shared = [
        x for x in (rows[0].get(name, ()) if rows else ()) if all(x in row[name] for row in rows)
    ]
    return {x: statistics.fmean(row[name][x] for row in rows) for x in shared}
