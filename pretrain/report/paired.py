"""Differences from a baseline. A seed's runs share their batches, and all share their samples."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pretrain.config.task_names import HARNESS
from pretrain.evaluation.intervals import Estimate, over_seeds
from pretrain.evaluation.store import RESULTS, SETTINGS, read_samples
from pretrain.evaluation.summary import gain_by_sample
from pretrain.runs.evaluations import Variant, basis_of, is_among
from pretrain.runs.rows import Row

from .curves import Curve, stack_seeds
from .entries import Entry, entries_of
from .history import Key, read_results
from .names import UNTIL
from .runs import Group, RunResults
from .seeds import kind_of, mean_gain

_Samples = dict[tuple[int, int], Row]  # by the sample's number and a hash of its text
_BATCHES = ("data.", "train.seq_len", "train.global_batch", "init_from", "init.data_", UNTIL)


class Baseline:
    """The group that the others are compared with."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._results = functools.cache(read_results)
        self._samples = functools.cache(_samples_in)

    def name_in(self, keys: Sequence[Key]) -> str:
        """The baseline's name, with its plainest variant if it has several among `keys`."""
        entries = self._entries(keys)
        name = entries[0].name if len(entries) > 1 else self.group.name
        has_scales = len({_scale(x.variants[0]) for x in entries}) > 1
        return name + ", or with a row's own length scale" * has_scales

    def key_for(self, group: Group, key: Key, keys: Sequence[Key]) -> Key | None:
        """What to compare a group's result with: the same task and length, decoded most plainly.

        Another group is compared under its own length scale, if the baseline has that too.
        """
        entries = self._entries([x for x in keys if x.task == key.task])
        if group is not self.group:
            entries = [
                x for x in entries if _scale(x.variants[0]) == _scale(key.variant)
            ] or entries
        against = entries[0].key(key.task, key.length)
        return None if group is self.group and key == against else against

    def difference(self, group: Group, key: Key, against: Key) -> Row | None:
        """The group's score less the baseline's (of perplexity, the ratio). None if unpaired."""
        gains, paired_by = [], {"seed": True, "sample": True}
        for run, other in _pairs(group.runs, self.group.runs):
            ours, theirs = run.results.get(key, {}), other.results.get(against, {})
            if None in (ours.get("score"), theirs.get("score")):
                continue
            if basis_of(ours) != basis_of(theirs) or not run.is_as_far_as(other):
                continue
            first, second = self._scores(run, ours), self._scores(other, theirs)
            if both := sorted(first.keys() & second.keys()):
                gains.append(gain_by_sample(key.task, [(first[x], second[x]) for x in both]))
            elif not (first and second) and _look_alike(run, ours, other, theirs):
                scale = math.log if key.task == "perplexity" else float
                gains.append(Estimate(scale(ours["score"]) - scale(theirs["score"]), None, None))
                paired_by["sample"] = False
            paired_by["seed"] &= None not in (run.seed, other.seed)
        if not gains:
            return None
        words = " and ".join(filter(paired_by.get, paired_by)) or "nothing"
        return mean_gain(key.task, gains)._asdict() | {"seeds": len(gains), "paired_by": words}

    def curve(self, group: Group, metric: str) -> Curve | None:
        """The difference at each step, for the seeds that had the baseline's batches."""
        found = []
        for run, other in _pairs(group.curve_runs, self.group.curve_runs):
            if metric not in run.curves or metric not in other.curves:
                continue
            if _subset(run, _BATCHES) != _subset(other, _BATCHES):
                continue
            if metric == "validation_loss" and run.validated_on != other.validated_on:
                continue
            if both := stack_seeds([run.curves[metric], other.curves[metric]]):
                found.append(Curve(both.steps, both.values[:1] - both.values[1:]))
        return stack_seeds(found)

    def last_loss(self, group: Group) -> Row | None:
        """The difference in validation loss, if both ended at one step."""
        metric = "validation_loss"
        curves = self.curve(group, metric), group.full_curve(metric), self.group.full_curve(metric)
        if not curves[0] or len({x and x.steps[-1] for x in curves}) > 1:
            return None
        gains = [Estimate(float(x), None, None) for x in curves[0].values[:, -1]]
        return over_seeds(gains)._asdict() | {"seeds": len(gains), "paired_by": "seed"}

    def _entries(self, keys: Sequence[Key]) -> list[Entry]:
        """The baseline's rows that have a score, the plainest first."""
        entries = entries_of([self.group], list(filter(self.group.rows, keys)))
        return sorted(entries, key=lambda entry: _plainness(entry.variants[0]))

    def _scores(self, run: RunResults, result: Row) -> _Samples:
        """The samples behind a result, if its evaluation was named or lies in the run's folder."""
        if not run.folder or kind_of(result["task"]) == HARNESS:  # whose metrics need be no means
            return {}
        inside = sorted(path.parent for path in run.folder.glob(f"*/{SETTINGS}"))
        folders = (*run.evaluations, run.folder, *inside)
        folder = next((x for x in folders if is_among(result, self._results(x / RESULTS))), None)
        cell = result["task"], result["length"], result["decoder"]
        return self._samples(folder).get(cell, {}) if folder else {}


def _plainness(variant: Variant) -> tuple[bool, str]:
    """Sort the variant that changes least first."""
    return variant.decoder != "greedy", str(variant._replace(length_scale=_scale(variant)))


def _scale(variant: Variant) -> str | None:
    return None if variant.length_scale == "none" else variant.length_scale


def _pairs(ours: list[RunResults], theirs: list[RunResults]) -> list[tuple[RunResults, RunResults]]:
    """Pair the runs by seed. A model that is no run has none, and goes with every seed."""
    return [(x, y) for x in ours for y in theirs if None in (x.seed, y.seed) or x.seed == y.seed]


def _look_alike(run: RunResults, ours: Row, other: RunResults, theirs: Row) -> bool:
    """Whether two results were measured on the same samples, as far as the results tell."""
    prompts = {row.get("example", {}).get("prompt") for row in (ours, theirs)}
    if len(prompts) > 1 or ours.get("samples") != theirs.get("samples"):
        return False
    # By default, perplexity is measured on the run's own validation text.
    return ours["task"] != "perplexity" or _subset(run, ("data.",)) == _subset(other, ("data.",))


def _subset(run: RunResults, starts: tuple[str, ...]) -> Row:
    return {key: value for key, value in run.settings.items() if key.startswith(starts)}


def _samples_in(folder: Path) -> dict[tuple[object, ...], _Samples]:
    cells: dict[tuple[object, ...], _Samples] = defaultdict(dict)
    for row in read_samples(folder):
        if row.get("score") is not None:
            text = hash((row.get("prompt"), *row.get("answers", ())))
            kept: Row = {x: row[x] for x in ("score", "document", "right") if x in row}
            cells[row["task"], row["length"], row["decoder"]][row["index"], text] = kept
    return cells
