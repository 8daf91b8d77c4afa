"""What guessing scores on a task, and which models do little better at their training length."""

import statistics
from collections.abc import Iterator, Sequence

from data_prep.builtin import facts
from pretrain.config.task_names import FACT_TASKS
from pretrain.evaluation.formatting import number
from pretrain.runs.rows import Row

from .figures import tokens
from .history import Key
from .runs import Group
from .seeds import kind_of

_LEAST = 10  # counts as learned where chance is unknown: such a task may be hard for any model


def chance_of(result: Row) -> float | None:
    """The score of the best guess, if that is known."""
    if result["task"].partition(":")[0] in FACT_TASKS and kind_of(result["task"]) == "recall":
        return statistics.fmean(100 / len(answers) for answers in facts.QUESTIONS.values())
    return result.get("chance")


def chance_by_length(groups: Sequence[Group], keys: Sequence[Key]) -> dict[int, float]:
    rows = (row for key in keys for group in groups for row in group.rows(key))
    return {row["length"]: x for row in rows if (x := chance_of(row)) is not None}


def not_learned(group: Group, task: str) -> dict[int | None, Row]:
    """The seeds that have not learned a recall task, each with the result that shows it.

    That is its best at the longest length within its training length, since a decoder or a scaling
    may spoil what the model can do.
    """
    failed = {}
    for run in group.runs if kind_of(task) == "recall" else ():
        rows = [x for x in run.results.values() if x["task"] == task and x["score"] is not None]
        rows = [x for x in rows if x["length"] <= (group.train_length or 0)]
        if best := max(rows, key=lambda x: (x["length"], x["score"]), default=None):
            chance = chance_of(best)
            if best["score"] < (_LEAST if chance is None else (chance + 100) / 2):
                failed[run.seed] = best
    return failed


def not_learned_text(group: Group, task: str) -> str:
    """A suffix for the group's scores of this task."""
    count, seeds = len(not_learned(group, task)), len(group.runs)
    if count in (0, seeds):
        return " (not learned)" * bool(count)
    return f" (not learned by {count} of {seeds})"


def not_learned_notes(groups: Sequence[Group], task: str) -> Iterator[str]:
    """One note that names every group with such a seed, if there is any."""
    parts = []
    for group in groups:
        if failed := not_learned(group, task):
            seeds = f" with seed {', '.join(map(str, failed))}" * (len(failed) < len(group.runs))
            score = number(statistics.fmean(x["score"] for x in failed.values()), 2)
            length = tokens(max(x["length"] for x in failed.values()))
            parts.append(f"{group.name}{seeds} scores {score} at {length} tokens")
    if parts:
        yield f"{task} was not learned within the training length: {'; '.join(parts)}."
