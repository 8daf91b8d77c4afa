"""Read runs and evaluations, and group the runs that differ only in their seed."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from pretrain.config.run import essentials, flattened
from pretrain.config.task_names import HARNESS, parse_task
from pretrain.errors import UserError
from pretrain.evaluation.intervals import Estimate, metric_bounds, over_seeds
from pretrain.evaluation.store import RESULTS
from pretrain.runs.evaluations import EVALUATIONS, basis_of, variant
from pretrain.runs.folder import IDENTITY, SETTINGS, read_record
from pretrain.runs.metrics import METRICS
from pretrain.runs.rows import Row, read_rows

from .curves import Curve, joined, read_curves
from .names import names_of

Key = tuple[str, int | None, str]  # a task, a length, and a decoder with any ablation


class RunResults(NamedTuple):
    name: str
    settings: dict[str, Any]  # empty for a model that is no run
    curves: dict[str, Curve]
    history: dict[int, dict[Key, Row]]  # by step, in order
    folder: Path | None = None
    last_step: int = 0  # that it has trained
    validated_on: int | None = None  # sequences

    @property
    def seed(self) -> int | None:
        return self.settings.get("seed")

    @property
    def is_unfinished(self) -> bool:
        return self.last_step < self.settings.get("train.steps", 0)

    @property
    def results(self) -> dict[Key, Row]:
        """Of the last step evaluated."""
        return next(reversed(self.history.values()), {})

    @property
    def step(self) -> int | None:
        """The one that was evaluated."""
        return next((row.get("step") for row in self.results.values()), None)

    def is_another_seed_of(self, other: "RunResults") -> bool:
        """The same seed twice is a comparison, such as of layouts. So are two steps."""
        steps = {self.step, other.step} - {None}
        return self.seed != other.seed and len(steps) < 2


class Group(NamedTuple):
    label: str  # from the runs' folders, so that programs can find it in the CSV files
    runs: list[RunResults]
    name: str = ""  # for people: what sets it apart from the other groups

    @property
    def train_length(self) -> int | None:
        run = self.runs[0]
        stated = (row.get("train_length") for row in run.results.values())
        return run.settings.get("train.seq_len") or next(stated, None)

    @property
    def drawn(self) -> list[RunResults]:
        """The seeds in its curves. One that failed early would cut the others' short."""
        return [run for run in self.runs if not run.is_unfinished] or self.runs

    def rows(self, key: Key) -> list[Row]:
        """Of the seeds that have this result. An old score is left out beside a corrected one."""
        found = (run.results.get(key) for run in self.runs)
        rows = [row for row in found if row and row["score"] is not None]
        if any(row.get("corrected") for row in rows):
            return [row for row in rows if "format_version" in row]
        return rows

    def estimate(self, key: Key) -> Row:
        """The interval is over the samples, or over the seeds where that is wider."""
        rows = self.rows(key)
        if not rows:
            return dict.fromkeys(Estimate._fields) | {"seeds": 0}
        kind = kind_of(key[0])
        bounds = (float(kind == "perplexity"), {"recall": 100, "salience": 1}.get(kind, math.inf))
        if kind == HARNESS:
            bounds = metric_bounds(key[0].split("/")[1], max(row["score"] for row in rows))
        estimates = [Estimate(row["score"], row["low"], row["high"]) for row in rows]
        return over_seeds(estimates, *bounds)._asdict() | {"seeds": len(rows)}

    def by_step(self, key: Key) -> dict[int, Row]:
        """The estimates at the steps that all seeds with this result have."""
        scored = (
            {
                step
                for step, rows in run.history.items()
                if rows.get(key, {}).get("score") is not None
            }
            for run in self.runs
        )
        found = list(filter(None, scored))
        return {
            x: self._at(x).estimate(key) for x in sorted(set.intersection(*found) if found else ())
        }

    def _at(self, step: int) -> "Group":
        runs = [x._replace(history={step: x.history.get(step, {})}) for x in self.runs]
        return self._replace(runs=runs)

    def whole(self, metric: str) -> Curve | None:
        """The seeds that have this metric, at the steps that all of those have."""
        return joined([run.curves[metric] for run in self.drawn if metric in run.curves])

    def curve(self, metric: str) -> dict[int, float]:
        """The mean of the seeds, thinned."""
        return whole.means() if (whole := self.whole(metric)) else {}


def kind_of(task: str) -> str:
    if task.startswith(f"{HARNESS}:"):
        return HARNESS
    try:
        name, mode = parse_task(task)[0]
    except ValueError:
        return "recall"
    return mode if mode in ("salience", "inside") else name if name == "perplexity" else "recall"


def load_groups(paths: Sequence[Path]) -> list[Group]:
    """Each path is a run, a sweep, or the folder of an evaluation."""
    folders = dict.fromkeys(folder.resolve() for path in paths for folder in _folders(path))
    by_settings: dict[str, list[RunResults]] = defaultdict(list)
    for folder in folders:
        run = _load_run(folder) if (folder / IDENTITY).exists() else _load_evaluation(folder)
        key = ascii(sorted((run.settings | {"seed": 0}).items())) if run.settings else str(folder)
        while not all(map(run.is_another_seed_of, by_settings[key])):
            key += "+"
        by_settings[key].append(run)
    groups: list[Group] = []
    for runs in by_settings.values():
        label = first = _label(runs, list(by_settings.values()))
        while any(group.label == label for group in groups):
            label = f"{first} ({len(groups) + 1})" if label == first else f"{label}'"
        groups.append(Group(label, runs))
    return _named(groups)


def never_started(paths: Sequence[Path]) -> list[str]:
    """The runs of these sweeps that were queued on Slurm, and have nothing to show."""
    queued = (x.parents[1] for path in paths for x in sorted(path.glob("*/slurm/jobs.json")))
    return [x.name for x in queued if not (x / IDENTITY).exists() and not (x / RESULTS).exists()]


def _named(groups: list[Group]) -> list[Group]:
    trained = {x.label: x.runs[0].settings for x in groups if x.runs[0].settings}
    by_label = dict(zip(trained, names_of(list(trained.values())), strict=True))
    names = [by_label.get(group.label, group.label) for group in groups]
    return [
        group._replace(name=name if names.count(name) == 1 else f"{name} ({group.label})")
        for group, name in zip(groups, names, strict=True)
    ]


def _folders(path: Path) -> Iterator[Path]:
    def holds_results(folder: Path) -> bool:
        return (folder / IDENTITY).exists() or (folder / RESULTS).exists()

    found = [path] if holds_results(path) else sorted(filter(holds_results, path.glob("*/")))
    if not found:
        raise UserError(f"{path} is neither a run, a sweep nor an evaluation; check the path")
    yield from found


def _label(runs: list[RunResults], groups: list[list[RunResults]]) -> str:
    if (len(groups) == 1 and len(runs) == 1) or not runs[0].settings:
        return runs[0].name
    parts = [x for x in runs[0].name.split(",") if not x.startswith("seed=")]
    if len(runs) == 1 and any(
        x.settings | {"seed": 0} == runs[0].settings | {"seed": 0}
        for other in groups
        if other is not runs
        for x in other
    ):
        return runs[0].name
    if len(runs) == 1 or (parts and all(set(parts) <= set(run.name.split(",")) for run in runs)):
        return ",".join(parts) or runs[0].name
    return " & ".join(run.name for run in runs)


def _load_run(folder: Path) -> RunResults:
    phases = read_record(folder).phases
    try:
        record = yaml.safe_load((folder / SETTINGS).read_bytes())
        settings = essentials(record)
    except (yaml.YAMLError, AttributeError, KeyError):
        raise UserError(f"{folder / SETTINGS} is damaged; restore it") from None
    if phases[1:]:  # runs that end alike are one experiment only if they also began alike
        settings["--change"] = [
            (x.global_batch, x.seq_len, x.packing, x.sources, then.steps_before)
            for x, then in itertools.pairwise(phases)
        ]
    if parent := settings["init_from"]:  # in a sweep, each seed may start from a run of its own
        place, _, name = parent.rpartition("/")
        parts = [x for x in name.split(",") if x != f"seed={settings['seed']}"]
        settings["init_from"] = f"{place}/{','.join(parts)}".rstrip("/")
    curves, last_step = read_curves(folder / METRICS, settings["train.steps"])
    history = _history(folder / EVALUATIONS)
    validated_on = flattened(record).get("validation.sequences")
    return RunResults(folder.name, settings, curves, history, folder, last_step, validated_on)


def _load_evaluation(folder: Path) -> RunResults:
    history = _history(folder / RESULTS)
    model = next((row.get("model") for rows in history.values() for row in rows.values()), None)
    name = f"{model} ({folder.name})" if model else folder.name
    return RunResults(name, {}, {}, history, folder)


def _history(path: Path) -> dict[int, dict[Key, Row]]:
    """Of each task, the results that can be compared with the last one of its last step."""
    rows = list(read_rows(path))
    if not all({"task", "length", "decoder", "score", "low", "high"} <= row.keys() for row in rows):
        raise UserError(f"{path} was not written by `pretrain eval`; check the path")
    rows.sort(key=lambda row: row.get("step") or 0)
    bases = {row["task"]: basis_of(row) for row in rows}
    history: dict[int, dict[Key, Row]] = {}
    for row in (row for row in rows if basis_of(row) == bases[row["task"]]):
        key = (row["task"], row["length"], variant(row))
        history.setdefault(row.get("step") or 0, {})[key] = row
    return history
