"""Read runs and evaluations, and group the runs that differ only in their seed."""

import contextlib
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from pretrain.config.run import experiment_settings, flattened
from pretrain.errors import UserError
from pretrain.evaluation.intervals import Estimate
from pretrain.evaluation.store import RESULTS
from pretrain.runs.evaluations import COST, COSTS, EVALUATIONS, basis_of, is_among, version_of
from pretrain.runs.folder import IDENTITY, SETTINGS, read_record
from pretrain.runs.metrics import METRICS
from pretrain.runs.rows import Row

from .curves import Curve, read_curves, stack_seeds
from .history import History, Key, history_of, read_results
from .names import earlier_settings, names_of, short_texts
from .seeds import mean_score


class RunResults(NamedTuple):
    name: str
    settings: dict[str, Any]  # empty for a model that is no run
    curves: dict[str, Curve]
    history: History
    folder: Path | None = None
    last_step: int = 0  # that it has trained
    validated_on: int | None = None  # sequences
    evaluations: tuple[Path, ...] = ()  # those of its folders that were named beside it

    @property
    def seed(self) -> int | None:
        return self.settings.get("seed")

    @property
    def is_unfinished(self) -> bool:
        return self.last_step < self.settings.get("train.steps", 0)

    @property
    def results(self) -> dict[Key, Row]:
        """The results of the last step evaluated."""
        return next(reversed(self.history.values()), {})

    @property
    def step(self) -> int | None:
        """The last step evaluated."""
        return next((row.get("step") for row in self.results.values()), None)

    @property
    def end(self) -> int:
        """The run's final step, or 0 if that is not known."""
        stated = (row.get("train_steps", 0) for row in self.results.values())
        return self.settings.get("train.steps") or max(stated, default=0)

    @property
    def is_stale(self) -> bool:
        """Whether its scores are of a step before its end."""
        return self.step is not None and self.step < self.end

    def comparable_steps(self, key: Key) -> set[int]:
        """The steps that have this score. Perplexity counts only on the last one's samples."""
        rows = {step: results.get(key, {}) for step, results in self.history.items()}
        counts = {x: row.get("samples") for x, row in rows.items() if row.get("score") is not None}
        return {x for x in counts if key.task != "perplexity" or counts[x] == counts[max(counts)]}

    def is_as_far_as(self, other: "RunResults") -> bool:
        """Whether their scores are of one step, or else both of finished models."""
        if self.step == other.step:
            return True
        are_known = None in (self.step, other.step) or bool(self.end and other.end)
        return are_known and not (self.is_stale or other.is_stale)

    def is_another_seed_of(self, other: "RunResults") -> bool:
        """Whether to average the two runs: their seeds differ, and their evaluated steps do not."""
        steps = {self.step, other.step} - {None}
        return self.seed != other.seed and len(steps) < 2


class Group(NamedTuple):
    """The runs of one experiment, which differ only in their seed."""

    name: str  # no two groups of a report have the same
    runs: list[RunResults]

    @property
    def step(self) -> int | None:
        """The last step evaluated."""
        return next((run.step for run in self.runs if run.step is not None), None)

    @property
    def train_length(self) -> int | None:
        run = self.runs[0]
        stated = (row.get("train_length") for row in run.results.values())
        return run.settings.get("train.seq_len") or next(stated, None)

    @property
    def curve_runs(self) -> list[RunResults]:
        """The runs whose curves are drawn: the finished ones, since others would cut them short."""
        return [run for run in self.runs if not run.is_unfinished] or self.runs

    def name_of(self, run: RunResults) -> str:
        return self.name if run.seed is None else f"{self.name}, seed={run.seed}"

    def was_asked(self, key: Key) -> bool:
        """Whether any seed has this result, even one with no score."""
        return any(key in run.results for run in self.runs)

    def rows(self, key: Key) -> list[Row]:
        """The result of each seed that has one. An older format's is left out beside a newer's."""
        found = (run.results.get(key) for run in self.runs)
        rows = [row for row in found if row and row["score"] is not None]
        newest = max(map(version_of, rows), default=0)
        bases = {basis_of(row) for row in rows if version_of(row) == newest}
        return [row for row in rows if basis_of(row) in bases]

    def estimate(self, key: Key) -> Row:
        """The mean score of the seeds, its interval, and how many `seeds` have it."""
        rows = self.rows(key)
        found = mean_score(key.task, rows)._asdict() if rows else dict.fromkeys(Estimate._fields)
        return found | {"seeds": len(rows)}

    def cost(self, key: Key) -> dict[str, float | None]:
        """Each of `COSTS`, as the mean of the seeds that have it."""
        costs = [row.get(COST, {}) for row in self.rows(key)]
        found = {name: [cost[name] for cost in costs if name in cost] for name in COSTS}
        return {name: statistics.fmean(x) if x else None for name, x in found.items()}

    def by_step(self, key: Key) -> dict[int, Row]:
        """The estimates at the steps that all seeds with this result have."""

        def at(step: int) -> Group:
            runs = [x._replace(history={step: x.history.get(step, {})}) for x in self.runs]
            return self._replace(runs=runs)

        found = list(filter(None, (run.comparable_steps(key) for run in self.runs))) or [set()]
        return {step: at(step).estimate(key) for step in sorted(set.intersection(*found))}

    def full_curve(self, metric: str) -> Curve | None:
        """A metric's unthinned curve for each seed that has it, at the steps that they share."""
        return stack_seeds([run.curves[metric] for run in self.curve_runs if metric in run.curves])

    def curve(self, metric: str) -> dict[int, float]:
        """A metric's mean over the seeds, thinned to what a figure can show."""
        return whole.means() if (whole := self.full_curve(metric)) else {}


def load_groups(paths: Sequence[Path], names: Mapping[Path, str] | None = None) -> list[Group]:
    """Read runs, sweeps and evaluation folders, and group the runs by experiment.

    `names` has the user's own names for some of the paths.
    """
    folders = dict.fromkeys(folder.resolve() for path in paths for folder in _folders(path))
    by_settings: dict[str, list[RunResults]] = defaultdict(list)
    for run in _with_alike_parents(_load(list(folders))):
        key = _experiment(run.settings) if run.settings else str(run.folder)
        while not all(map(run.is_another_seed_of, by_settings[key])):
            key += "+"
        by_settings[key].append(run)
    groups = [Group("", runs) for runs in by_settings.values()]
    return _named(groups, _given_names(groups, names or {}))


def group_in(groups: Sequence[Group], folder: Path) -> Group | None:
    """The group of the run or the evaluation in this folder."""
    own = [x for x in groups for run in x.runs if run.folder == folder.resolve()]
    own += [x for x in groups for run in x.runs if folder.resolve() in run.evaluations]
    return next(iter(own), None)


def never_started(paths: Sequence[Path]) -> list[Path]:
    """The runs of these sweeps that were queued on Slurm, and have nothing to show."""
    queued = (x.parents[1] for path in paths for x in sorted(path.glob("*/slurm/jobs.json")))
    return [x for x in queued if not (x / IDENTITY).exists() and not (x / RESULTS).exists()]


def _given_names(groups: list[Group], names: Mapping[Path, str]) -> list[str]:
    """Each group's name from the user, or an empty one. One seed stands for all of a group's."""
    given = [""] * len(groups)
    for path, name in names.items():
        for folder in _folders(path):
            own = group_in(groups, folder)
            place = next(n for n, group in enumerate(groups) if group is own)
            if given[place] not in ("", name):
                raise UserError(
                    f"{folder} would be named both {given[place]!r} and {name!r}, since a run's "
                    "seeds and evaluations share one row; give one name"
                )
            given[place] = name
    return given


def _named(groups: list[Group], given: list[str]) -> list[Group]:
    """Name the groups. Those that share a name are told apart by settings, and then by folders."""

    def by_settings(places: Sequence[int]) -> dict[int, str]:
        trained = {n: x for n in places if (x := groups[n].runs[0].settings)}
        found = dict(zip(trained, names_of(list(trained.values())), strict=True))
        return {n: found.get(n, groups[n].runs[0].name) for n in places}

    names = by_settings(range(len(groups)))
    for name in filter(None, dict.fromkeys(given)):
        own = by_settings([n for n, x in enumerate(given) if x == name])
        names |= {n: f"{name}, {x}" if len(own) > 1 else name for n, x in own.items()}
    for name in list(names.values()):
        if len(alike := [n for n, x in names.items() if x == name]) > 1:
            folders = short_texts([str(groups[n].runs[0].folder) for n in alike])
            for n, folder in zip(alike, folders, strict=True):
                names[n] = name if name == given[n] else f"{name} ({folder})"
    return [group._replace(name=names[n]) for n, group in enumerate(groups)]


def _folders(path: Path) -> Iterator[Path]:
    def holds_results(folder: Path) -> bool:
        return (folder / IDENTITY).exists() or (folder / RESULTS).exists()

    found = [path] if holds_results(path) else sorted(filter(holds_results, path.glob("*/")))
    if not found:
        raise UserError(f"{path} is neither a run, a sweep nor an evaluation; check the path")
    yield from found


def _experiment(settings: dict[str, Any]) -> str:
    """A key that is equal for settings which differ only in their seed."""
    return ascii(sorted((settings | {"seed": 0}).items()))


def _load(folders: list[Path]) -> list[RunResults]:
    """Read the folders. An evaluation joins its run, but for results that the run cannot show."""
    evaluations = {x: read_results(x / RESULTS) for x in folders if not (x / IDENTITY).exists()}
    loaded = {x: _load_run(x, evaluations) for x in folders if x not in evaluations}
    for folder, rows in evaluations.items():
        runs = [run for run in loaded.values() if folder in run.evaluations]
        shown = [x for run in runs for step in run.history.values() for x in step.values()]
        hidden = [row for row in rows if not is_among(row, shown)]
        if hidden or not runs:
            loaded[folder] = _load_evaluation(folder, hidden)
    return [loaded[x] for x in folders if x in loaded]


def _load_run(folder: Path, evaluations: dict[Path, list[Row]]) -> RunResults:
    record, published = read_record(folder), read_results(folder / EVALUATIONS)
    settings, stored = _read_settings(folder)
    curves, last_step = read_curves(folder / METRICS, settings["train.steps"])
    # A rewind changes the key, and an older result has none. A read-only run has no results.
    own = {
        path: rows
        for path, rows in evaluations.items()
        if rows and all(x.get("run") == record.key or is_among(x, published) for x in rows)
    }
    history = history_of([*published, *itertools.chain(*own.values())], record.phases)
    validated_on = stored.get("validation.sequences")
    return RunResults(
        folder.name, settings, curves, history, folder, last_step, validated_on, tuple(own)
    )


def _read_settings(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that define a run's experiment, and all that it stores."""
    phases = read_record(folder).phases
    try:
        record = yaml.safe_load((folder / SETTINGS).read_bytes())
        settings = experiment_settings(record)
    except (yaml.YAMLError, AttributeError, KeyError):
        raise UserError(f"{folder / SETTINGS} is damaged; restore it") from None
    # Runs that end alike are one experiment only if they also began alike.
    return settings | earlier_settings(phases), flattened(record)


def _with_alike_parents(runs: list[RunResults]) -> list[RunResults]:
    """Give one `init_from` to the runs whose parents differ only in their seed."""
    origins = [x.folder and x.settings and _origin(x.settings, (x.folder,)) for x in runs]
    names: dict[object, str] = {}
    for run, origin in zip(runs, origins, strict=True):
        if origin:
            names[origin] = max(names.get(origin, ""), _parent_name(run.settings), key=len)
    return [
        run._replace(settings=run.settings | {"init_from": names[origin]}) if origin else run
        for run, origin in zip(runs, origins, strict=True)
    ]


def _origin(settings: dict[str, Any], children: tuple[Path, ...]) -> str | None:
    """Identify a run's parent by its settings but for the seed, or else by its name."""
    if not settings["init_from"]:
        return None
    stated = Path(settings["init_from"])
    for parent in (stated, children[-1].parent / stated.name):  # the sweep may have moved
        if parent not in children:
            with contextlib.suppress(UserError, OSError):
                its = _read_settings(parent)[0]
                return _experiment(its | {"init_from": _origin(its, (*children, parent))})
    return _parent_name(settings)


def _parent_name(settings: dict[str, Any]) -> str:
    place, _, name = settings["init_from"].rpartition("/")
    parts = [x for x in name.split(",") if x != f"seed={settings['seed']}"]
    return f"{place}/{','.join(parts)}".rstrip("/")


def _load_evaluation(folder: Path, rows: list[Row]) -> RunResults:
    model = next((row.get("model") for row in rows), None)
    name = f"{model} ({folder.name})" if model else folder.name
    return RunResults(name, {}, {}, history_of(rows), folder)
