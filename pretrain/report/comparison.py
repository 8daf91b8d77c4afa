"""The opening section: each run's main scores, and their differences from the baseline's."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from pretrain.evaluation.formatting import cost_text, with_interval
from pretrain.evaluation.intervals import Estimate, over_seeds

from .cells import difference_text, is_clear, score_text, signed_text
from .chance import not_learned, not_learned_text
from .entries import Entry, entries_of, keys_of
from .figures import tokens
from .history import Key
from .page import MARK, Page
from .paired import Baseline
from .results import scored_tasks
from .runs import Group


def add_comparison(page: Page, groups: Sequence[Group], baseline: Baseline) -> None:
    tasks = scored_tasks(groups)
    keys = [key for key in keys_of(groups) if key.task in tasks]
    entries = entries_of(groups, keys)
    page.section("Comparison" if len(entries) > 1 else "Summary")
    columns = [(task, n) for task in tasks for n in _main_lengths(groups, keys, task)]
    header = ["", *(f"{x} at {tokens(n)}" if n else x for x, n in columns), "validation loss"]
    scores, differences, seen = [], [], set()
    for entry in entries:
        group, own = entry.group, [entry.key(*column) for column in columns]
        scores.append([entry.name, *(_score(entry, key) for key in own), ""])
        gains = (difference_text(baseline, entry, key, keys) for key in own)
        differences.append([entry.name, *gains, ""])
        if group.name not in seen:  # the loss does not depend on the decoder
            seen.add(group.name)
            scores[-1][-1] = _validation_loss(group)
            if group is not baseline.group and (loss := baseline.last_loss(group)):
                differences[-1][-1] = signed_text(loss, group)
    page.table(header, scores)
    for text in _warnings(groups, tasks):
        page.warning(text)
    if any(any(row[1:]) for row in differences):
        page.heading(f"Paired differences from {baseline.name_in(keys)}")
        page.table(header, differences)
        page.note(
            f"{MARK} The 95% interval, before rounding, excludes 0. Perplexities are ratios, so "
            "theirs excludes 1. Each run is paired with the baseline's of the same seed, and each "
            "sample with the same sample unless a cell says otherwise. Where there is no such "
            "pair, a cell is blank."
        )
    _pairs_table(page, groups)
    for text in _notes(groups, tasks):
        page.note(text)
    header = ["run", "task", "length", "decoder", "baseline", "baseline decoder"]
    header += ["difference", "low", "high", "seeds", "paired by", "clear"]
    page.csv("differences", header, list(_differences(groups, baseline, keys)))


def _score(entry: Entry, key: Key) -> str:
    warning = not_learned_text(entry.group, key.task) if entry.group.rows(key) else ""
    return score_text(entry, key) + warning


def _pairs_table(page: Page, groups: Sequence[Group]) -> None:
    """Add the share of pairs that pruning left, from each run's `inside` evaluations."""
    shares: dict[str, dict[int, str]] = {}
    for key, group in itertools.product(keys_of(groups), groups):
        if key.length and (found := [row["pairs"] for row in group.rows(key) if "pairs" in row]):
            share = cost_text("pairs", float(np.mean(np.array(found, float))))
            shares.setdefault(group.name, {}).setdefault(key.length, share)
    if lengths := sorted({n for own in shares.values() for n in own}):
        page.heading("Query-key pairs computed")
        rows = [[name, *(own.get(n, "") for n in lengths)] for name, own in shares.items()]
        page.table(["", *map(tokens, lengths)], rows)
        page.note(
            "In the layers with a decay. Dense attention computes 100%, and at short lengths "
            "whole tiles make it more."
        )


def _main_lengths(groups: Sequence[Group], keys: list[Key], task: str) -> list[int | None]:
    """The lengths to show: the longest that most runs have a score at, and the longest of all."""
    scored = {
        (key.length, x.name) for key in keys if key.task == task for x in groups if x.rows(key)
    }
    lengths = [length for length, _ in scored]
    shared = max(lengths, key=lambda n: (lengths.count(n), n or 0))
    return list(dict.fromkeys([shared, max(lengths, key=lambda n: n or 0)]))


def _notes(groups: Sequence[Group], tasks: list[str]) -> Iterator[str]:
    runs = [run for group in groups for run in group.runs]
    if len(runs) > len(groups):
        yield (
            "Runs that differ only in their seed are averaged. Brackets and bands are 95% "
            "intervals: over the samples, or over the seeds where that is wider."
        )
    elif tasks:
        yield "Brackets and bands are 95% intervals over the samples, not over seeds."
    results = [row for run in runs for row in run.results.values()]
    if not results:
        yield "Nothing has been evaluated yet: `pretrain eval RUN` adds scores to this page."
    scored = {row["task"] for row in results if row["score"] is not None}
    reasons = {row["task"]: row["missing"] for row in reversed(results) if "missing" in row}
    yield from (f"{x} has no score: {reasons[x]}." for x in sorted(reasons.keys() - scored))
    if results and (waiting := [x.name for x in groups if not any(y.results for y in x.runs)]):
        yield f"Not evaluated yet: {'; '.join(waiting)}."


def _warnings(groups: Sequence[Group], tasks: list[str]) -> Iterator[str]:
    if any(not_learned(group, task) for group in groups for task in tasks):
        yield (
            "“not learned” means that a seed fails the task even within its training length, so "
            "its longer scores say little about length. The task's section has the figures."
        )
    for group, run in ((x, y) for x in groups for y in x.runs):
        if run.is_stale:
            yield (
                f"the scores of {group.name_of(run)} are of step {run.step:,} of {run.end:,}, and "
                "are paired with none of another step."
            )
        if run.is_unfinished:
            steps = f"{run.last_step:,} of {run.settings['train.steps']:,} steps"
            left_out = ", so the losses and curves leave it out" * (
                len(group.curve_runs) < len(group.runs)
            )
            yield f"{group.name_of(run)} has trained {steps}{left_out}."


def _differences(groups: Sequence[Group], baseline: Baseline, keys: list[Key]) -> Iterator[list]:
    other = baseline.group.name
    for group in groups:
        if group is not baseline.group and (loss := baseline.last_loss(group)):
            head = [group.name, "validation_loss", None, None, other, None]
            yield [*head, *loss.values(), is_clear(loss)]
        for key in filter(group.rows, keys):
            against = baseline.key_for(group, key, keys)
            if against and (found := baseline.difference(group, key, against)):
                clear = is_clear(found, key.task)
                yield [group.name, *key, other, against.variant, *found.values(), clear]


def _validation_loss(group: Group) -> str:
    if not (curve := group.full_curve("validation_loss")):
        return ""
    losses = [Estimate(float(x), None, None) for x in curve.values[:, -1]]
    return with_interval(over_seeds(losses, 0)._asdict())
