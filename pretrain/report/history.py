"""Read stored results, and keep those that can be compared with each other."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pretrain.checkpoint.phases import Phase
from pretrain.errors import UserError
from pretrain.runs.evaluations import Variant, basis_of, variant, version_of
from pretrain.runs.metrics import TIME
from pretrain.runs.rows import Row, read_rows


class Key(NamedTuple):
    """What a result is a score of."""

    task: str
    length: int | None
    variant: Variant = Variant()


History = dict[int, dict[Key, Row]]  # by step, in order


def read_results(path: Path) -> list[Row]:
    """Read a file of results, so that a result is the same row in its evaluation and its run."""
    rows = list(read_rows(path))
    if not all({"task", "length", "decoder", "score", "low", "high"} <= row.keys() for row in rows):
        raise UserError(f"{path} was not written by `pretrain eval`; check the path")
    for row in rows:
        row.pop(TIME, None)
        if _is_old_perplexity(row):  # its interval took the passages of a document as independent
            row |= {"low": None, "high": None}
        is_tie = row["task"].endswith(":likelihood") and row.get("gain", {}).get("score") == 0
        if is_tie and version_of(row) < 3:  # it has the interval for scores that tie by luck
            row["gain"] |= {"low": 0, "high": 0}
    return rows


def history_of(rows: Sequence[Row], phases: Sequence[Phase] = ()) -> History:
    """Arrange results by step, keeping those that can be compared with their task's latest.

    A result of an older format never hides one of a newer.
    """

    def basis(row: Row) -> object:
        if not _is_old_perplexity(row):
            return basis_of(row), []
        # Its basis may have missed a change of the run's sources.
        begun = [x for x in phases if x.steps_before < (row.get("step") or 0)]
        sources = [x.fingerprint for phase in begun[-1:] for x in phase.sources.values()]
        return basis_of(row), sources

    rows = sorted(rows, key=lambda row: (row.get("step") or 0, version_of(row)))
    bases = {row["task"]: basis(row) for row in rows}
    history: History = {}
    for row in (row for row in rows if basis(row) == bases[row["task"]]):
        key = Key(row["task"], row["length"], variant(row))
        history.setdefault(row.get("step") or 0, {})[key] = row
    return history


def _is_old_perplexity(row: Row) -> bool:
    return row["task"] == "perplexity" and version_of(row) < 3
