"""Differences from a baseline. A seed's runs share their batches, and all share their samples."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pretrain.config.task_names import HARNESS
from pretrain.evaluation.intervals import Estimate, over_seeds
from pretrain.evaluation.store import RESULTS, SETTINGS, read_samples
from pretrain.evaluation.summary import gain_by_sample
from pretrain.runs.evaluations import basis_of
from pretrain.runs.rows import Row

from .curves import Curve, joined
from .history import Key, read_results
from .runs import Group, RunResults, kind_of

_Samples = dict[tuple[int, int], Row]  # by the sample's number and a hash of its text
_BATCHES = ("data.", "train.seq_len", "train.global_batch", "init_from", "init.data_", "--change")


class Baseline:
    """The group that the others are compared with."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._results = functools.cache(read_results)
        self._samples = functools.cache(_samples_in)

    def name_in(self, keys: Sequence[Key]) -> str:
        """With its decoder, where it has several."""
        decoders = {x[2] for x in keys if self.group.rows(x)}
        suffix = f", {min(decoders, key=_plainness)}" if len(decoders) > 1 else ""
        if len(set(map(_scale, decoders))) > 1:
            suffix += ", or with a row's own length scale"
        return self.group.name + suffix

    def key_for(self, group: Group, key: Key, keys: Sequence[Key]) -> Key | None:
        """What to compare a group's result with: the same task and length, decoded most plainly.

        Another group is compared under its own length scale, if the baseline has that too.
        """
        decoders = [x[2] for x in keys if x[0] == key[0] and self.group.rows(x)]
        if group is not self.group:
            decoders = [x for x in decoders if _scale(x) == _scale(key[2])] or decoders
        against = key[0], key[1], min(decoders, key=_plainness, default="greedy")
        return None if group is self.group and key == against else against

    def difference(self, group: Group, key: Key, against: Key) -> Row | None:
        """Of perplexities, the ratio. None if no seed has results that can be compared."""
        kind = kind_of(key[0])
        most = {"recall": 100, "salience": 1}.get(kind, math.inf)
        gains, paired_by = [], {"seed": True, "sample": True}
        for run, other in _pairs(group.runs, self.group.runs):
            ours, theirs = run.results.get(key, {}), other.results.get(against, {})
            if None in (ours.get("score"), theirs.get("score")):
                continue
            if basis_of(ours) != basis_of(theirs) or not run.is_as_far_as(other):
                continue
            first, second = self._scores(run, ours), self._scores(other, theirs)
            if both := sorted(first.keys() & second.keys()):
                gains.append(gain_by_sample(key[0], [(first[x], second[x]) for x in both]))
            elif not (first and second) and _look_alike(run, ours, other, theirs):
                scale = math.log if kind == "perplexity" else float
                gains.append(Estimate(scale(ours["score"]) - scale(theirs["score"]), None, None))
                paired_by["sample"] = False
            paired_by["seed"] &= None not in (run.seed, other.seed)
        if not gains:
            return None
        estimate = over_seeds(gains, -most, most)
        if kind == "perplexity":  # a sample's score is a loss
            estimate = Estimate._make(x if x is None else math.exp(min(x, 700)) for x in estimate)
        words = " and ".join(filter(paired_by.get, paired_by)) or "nothing"
        return estimate._asdict() | {"seeds": len(gains), "paired_by": words}

    def curve(self, group: Group, metric: str) -> Curve | None:
        """The difference at each step, for the seeds that had the baseline's batches."""
        found = []
        for run, other in _pairs(group.drawn, self.group.drawn):
            if metric not in run.curves or metric not in other.curves:
                continue
            if _subset(run, _BATCHES) != _subset(other, _BATCHES):
                continue
            if metric == "validation_loss" and run.validated_on != other.validated_on:
                continue
            if both := joined([run.curves[metric], other.curves[metric]]):
                found.append(Curve(both.steps, both.values[:1] - both.values[1:]))
        return joined(found)

    def last_loss(self, group: Group) -> Row | None:
        """The difference in validation loss, if both ended at one step."""
        metric = "validation_loss"
        curves = self.curve(group, metric), group.whole(metric), self.group.whole(metric)
        if not curves[0] or len({x and x.steps[-1] for x in curves}) > 1:
            return None
        gains = [Estimate(float(x), None, None) for x in curves[0].values[:, -1]]
        return over_seeds(gains)._asdict() | {"seeds": len(gains), "paired_by": "seed"}

    def _scores(self, run: RunResults, result: Row) -> _Samples:
        """Empty unless the evaluation that gave `result` was named, or lies in the run's folder."""
        if not run.folder or kind_of(result["task"]) == HARNESS:  # whose metrics need be no means
            return {}
        inside = sorted(path.parent for path in run.folder.glob(f"*/{SETTINGS}"))
        folders = (*run.evaluations, run.folder, *inside)
        folder = next((x for x in folders if result in self._results(x / RESULTS)), None)
        cell = result["task"], result["length"], result["decoder"]
        return self._samples(folder).get(cell, {}) if folder else {}


def _plainness(decoder: str) -> tuple[bool, str]:
    return not decoder.startswith("greedy"), decoder.replace(" scale none", "")


def _scale(decoder: str) -> str:
    return found[1] if (found := re.search(r" scale (\w+)", decoder)) else "none"


def _pairs(ours: list[RunResults], theirs: list[RunResults]) -> list[tuple[RunResults, RunResults]]:
    """A model that is no run has no seed, and goes with each of the other's."""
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
            kept: Row = {name: row[name] for name in ("score", "document") if name in row}
            cells[row["task"], row["length"], row["decoder"]][row["index"], text] = kept
    return cells
