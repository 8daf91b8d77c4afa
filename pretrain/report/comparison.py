"""The opening section: each run's main scores, and their differences from the baseline's."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from pretrain.evaluation.formatting import with_interval
from pretrain.evaluation.intervals import Estimate, over_seeds

from .figures import tokens
from .history import Key
from .page import MISSING, Page
from .paired import Baseline
from .results import difference_text, keys_of, named_entries, score_text, scored_tasks, signed_text
from .runs import Group


def add_comparison(page: Page, groups: Sequence[Group], baseline: Baseline) -> None:
    tasks = scored_tasks(groups)
    keys = [key for key in keys_of(groups) if key.task in tasks]
    entries = named_entries(groups, keys)
    page.section("Comparison" if len(entries) > 1 else "Summary")
    columns = [(task, n) for task in tasks for n in _main_lengths(groups, keys, task)]
    header = ["", *(f"{x} at {tokens(n)}" if n else x for x, n in columns), "validation loss"]
    scores, differences, seen = [], [], set()
    for name, group, variant in entries:
        own = [Key(*x, variant) for x in columns]
        scores.append([name, *(score_text(group, x) if x in keys else "" for x in own), ""])
        differences.append([name, *(difference_text(baseline, group, x, keys) for x in own), ""])
        if group.label not in seen:  # the loss does not depend on the decoder
            seen.add(group.label)
            scores[-1][-1] = _validation_loss(group)
            if group is not baseline.group and (loss := baseline.last_loss(group)):
                differences[-1][-1] = signed_text(loss, group)
    page.table(header, scores)
    if any(any(row[1:]) for row in differences):
        page.heading(f"Paired differences from {baseline.name_in(keys)}")
        page.table(header, differences)
        page.note(
            "Each run is paired with the baseline's of the same seed, and each sample with the "
            "same sample unless a cell says otherwise. Perplexities are ratios. Where there is no "
            "such pair, a cell is blank."
        )
    _pairs_table(page, groups)
    for text in _notes(groups, tasks):
        page.note(text)
    header = ["run", "task", "length", "decoder", "baseline", "baseline decoder"]
    header += ["difference", "low", "high", "seeds", "paired by"]
    page.csv("differences", header, list(_differences(groups, baseline, keys)))


def _pairs_table(page: Page, groups: Sequence[Group]) -> None:
    """Add the share of pairs that pruning left, from each run's `inside` evaluations."""
    shares: dict[str, dict[int, str]] = {}
    for key, group in itertools.product(keys_of(groups), groups):
        if key.length and (found := [row["pairs"] for row in group.rows(key) if "pairs" in row]):
            share = f"{np.mean(np.array(found, float)):.0%}"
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
        (key.length, x.label) for key in keys if key.task == task for x in groups if x.rows(key)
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
    for run in (run for run in runs if run.is_stale):
        yield (
            f"Take care: the scores of {run.name} are of step {run.step:,} of {run.end:,}, and are "
            "paired with none of another step."
        )
    for group in groups:
        for run in (run for run in group.runs if run.is_unfinished):
            steps = f"{run.last_step:,} of {run.settings['train.steps']:,} steps"
            left_out = ", so the losses and curves leave it out" * (
                len(group.curve_runs) < len(group.runs)
            )
            yield f"Take care: {run.name} has trained {steps}{left_out}."


def _differences(groups: Sequence[Group], baseline: Baseline, keys: list[Key]) -> Iterator[list]:
    label = baseline.group.label
    for group in groups:
        if group is not baseline.group and (loss := baseline.last_loss(group)):
            yield [group.label, "validation_loss", None, None, label, None, *loss.values()]
        for key in keys:
            against = baseline.key_for(group, key, keys)
            if against and (found := baseline.difference(group, key, against)):
                yield [group.label, *key, label, against.variant, *found.values()]


def _validation_loss(group: Group) -> str:
    if not (curve := group.full_curve("validation_loss")):
        return MISSING
    losses = [Estimate(float(x), None, None) for x in curve.values[:, -1]]
    return with_interval(over_seeds(losses, 0)._asdict())
