"""What a place that receives a run's metrics must do. `upload.py` does the rest."""

import abc
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from pretrain.errors import UserError
from pretrain.runs.folder import RunRecord, Status

SCORES, COSTS = "eval/", "eval_cost/"  # how the names of an evaluation's figures begin


class StoreError(UserError):
    """A destination's failure, in one line without credentials."""


class Point(NamedTuple):
    name: str
    value: float
    unix_time: float
    step: int


class Copy(NamedTuple):
    """What a destination already holds of a run."""

    run_id: str
    marks: dict[str, str]  # the latest of those given to `write`
    last_steps: dict[str, int]  # of each metric


class Destination(abc.ABC):
    """Keeps one copy of a run for each `RunRecord.key`. A rewind gives the run a new key."""

    name: str
    place: str  # a path or an address, without credentials

    def __init__(self, run_dir: Path) -> None:
        """Raise `UserError` if a library is missing. Import none: the trainer calls this too."""
        self.run_dir = run_dir

    @abc.abstractmethod
    def open(
        self, record: RunRecord, retired: dict[str, str | None]
    ) -> AbstractContextManager[Copy]:
        """Find or create the copy of `record.key`, and set aside those of the `retired` keys.

        Each of those maps to the `rewound-N` folder that holds its steps, or None to delete it.
        """

    @abc.abstractmethod
    def write(self, points: Sequence[Point], marks: dict[str, str]) -> None:
        """Store the points, and then the marks, which tell the next upload where to begin.

        They are all metrics, in order of step, or all of evaluations, in any order, with repeats.
        """

    def set_status(self, status: Status, end_time: float) -> None:  # noqa: B027  # optional
        """Show whether the run is going on, or how it ended."""

    def metric_name(self, name: str) -> str:
        """The name in a form that this destination accepts."""
        return name
