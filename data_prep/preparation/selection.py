"""Decide each tokenized document's outcome: a split, or a reason to be left out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.errors import DataError
from data_prep.external_sort import sorted_rows
from data_prep.preparation.task_file import TaskFile
from data_prep.shards.manifest import SPLITS

OUTCOMES = (*SPLITS, "too_short", "too_long", "duplicate")
_HASHED = np.dtype([("hash", ">u8", 2), ("ordinal", ">i8")])


@dataclass(frozen=True)
class Selection:
    validation_share: float = 0.01
    deduplicate: bool = False
    min_tokens: int = 0
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.validation_share < 1:
            raise DataError(
                f"--validation-share is {self.validation_share}; it must be at least 0 and below "
                "1, such as 0.01 for 1%."
            )
        if self.min_tokens < 0 or (
            self.max_tokens is not None and self.max_tokens < max(1, self.min_tokens)
        ):
            raise DataError(
                "--min-tokens must be 0 or more, and --max-tokens no less, and above 0."
            )


def find_duplicates(tasks: Sequence[TaskFile], flags: Path) -> None:
    """Write a byte for each document: 1 if an earlier one has the same content."""

    def hashes() -> Iterator[np.ndarray]:
        first = 0
        for rows in (rows for task in tasks for rows in task.rows()):
            keys = np.empty(len(rows), _HASHED)
            keys["hash"], keys["ordinal"] = rows["hash"], np.arange(first, first + len(rows))
            first += len(rows)
            yield keys

    duplicate = np.memmap(flags, bool, "w+", shape=1 + sum(task.documents for task in tasks))
    last = np.empty(0)
    for chunk in sorted_rows(hashes(), _HASHED, flags.parent):
        found = chunk["hash"]
        repeats = np.append(np.array_equal(found[0], last), (found[1:] == found[:-1]).all(1))
        duplicate[chunk["ordinal"][repeats]], last = True, found[-1]
    duplicate.flush()


def outcomes(rows: np.ndarray, selection: Selection, duplicate: np.ndarray | None) -> np.ndarray:
    """Each document's index into `OUTCOMES`. Its content picks the split, so copies share one."""
    outcome = (rows["hash"][:, 0] < np.uint64(selection.validation_share * 2**64)).astype(np.int64)
    if duplicate is not None:
        outcome[duplicate] = OUTCOMES.index("duplicate")
    outcome[rows["length"] < selection.min_tokens] = OUTCOMES.index("too_short")
    if selection.max_tokens:
        outcome[rows["length"] > selection.max_tokens] = OUTCOMES.index("too_long")
    return outcome
