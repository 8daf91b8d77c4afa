"""The text of a table's cells. One that no evaluation asked for is blank."""

from collections.abc import Sequence

from pretrain.evaluation.formatting import number, with_interval
from pretrain.runs.rows import Row

from .entries import Entry
from .history import Key
from .page import MARK
from .paired import Baseline
from .runs import Group
from .seeds import kind_of


def score_text(entry: Entry, key: Key) -> str:
    if not entry.group.was_asked(key):
        return ""
    estimate = entry.group.estimate(key)
    notes = _seeds_text(estimate, entry.group) + _result_notes(entry, key)
    return with_interval(estimate) + notes * bool(estimate["seeds"])


def difference_text(baseline: Baseline, entry: Entry, key: Key, keys: Sequence[Key]) -> str:
    against = baseline.key_for(entry.group, key, keys)
    if not against or not (found := baseline.difference(entry.group, key, against)):
        return ""
    text = signed_text(found, entry.group, key.task) + _result_notes(entry, key)
    return text if "sample" in found["paired_by"] else f"{text} (not by sample)"


def signed_text(difference: Row, group: Group, task: str = "") -> str:
    """A difference, or a ratio of perplexities, with a mark if it `is_clear`."""
    is_ratio = kind_of(task) == "perplexity"
    score, space, interval = with_interval(difference, is_ratio).partition(" ")
    if not (interval or is_ratio):  # its scores' leading digits have cancelled
        score = number(float(difference["score"]), 2)
    sign = "×" if is_ratio else "+" * (difference["score"] > 0)
    mark = MARK * is_clear(difference, task)
    return sign + score + mark + space + interval + _seeds_text(difference, group)


def is_clear(difference: Row, task: str = "") -> bool:
    """Whether the interval excludes 0, or 1 for a ratio of perplexities."""
    low, high, same = difference["low"], difference["high"], kind_of(task) == "perplexity"
    return None not in (low, high) and not low <= same <= high


def step_text(group: Group) -> str:
    """The evaluated step as a suffix, unless the scores are known to be of the finished model."""
    steps = (x.step for x in group.runs if x.step is not None and (x.is_stale or not x.end))
    return next((f" (step {step:,})" for step in steps), "")


def _result_notes(entry: Entry, key: Key) -> str:
    return f" ({key.variant.scaling})" * (len(entry.variants) > 1) + step_text(entry.group)


def _seeds_text(estimate: Row, group: Group) -> str:
    short = 0 < estimate["seeds"] < len(group.runs)
    return short * f" ({estimate['seeds']} of {len(group.runs)} seeds)"
