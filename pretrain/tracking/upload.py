"""Bring a destination's copy of a run up to date with the run's folder.

A destination cannot remove a value, so none may be sent twice. Each metric goes in order of step,
and only past the last step that the destination has of it. All state is in the destination itself.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pretrain.errors import UserError
from pretrain.runs.evaluations import COST, EVALUATIONS, basis_of, variant
from pretrain.runs.folder import RunRecord, Status, read_record
from pretrain.runs.lock import lock_holder
from pretrain.runs.metrics import METRICS, TIME, end_of_step, parse_row
from pretrain.runs.rows import Row, is_damaged, read_rows

from .destination import COSTS, SCORES, Copy, Destination, Point, StoreError

_PROGRESS = "decay_pretrain.uploaded"  # "STARTS STEP": whole up to STEP, as of so many starts
_SCORED = "decay_pretrain.evaluations"  # how many results have been sent
_BATCH = 999  # with a mark, the most that MLflow takes in one request
_RESULTS = _BATCH // 4  # each has a score, and up to three costs


class RestartedError(UserError):
    """Another job has opened the folder, and may have rewound the rows that we were reading."""


class Upload:
    """Sends what an open destination lacks of its run. After any error, open another."""

    def __init__(self, destination: Destination, record: RunRecord, copy: Copy) -> None:
        self._destination, self._run_dir, self._record = destination, destination.run_dir, record
        self.run_id, self._last_steps = copy.run_id, copy.last_steps
        self.values = self.damaged_lines = self._offset = self._evaluations_size = 0
        self._scored, self.status = int(copy.marks.get(_SCORED, 0)), record.status
        self.step: int | None = None
        if progress := copy.marks.get(_PROGRESS):
            starts, step = map(int, progress.split())
            self.step = min([step, *(start.step for start in record.starts[starts:])])
            with (self._run_dir / METRICS).open("rb") as file:
                self._offset = end_of_step(file, self.step)

    @classmethod
    @contextlib.contextmanager
    def to(cls, destination: Destination) -> Iterator[Self]:
        """Open the destination. Any failure of it becomes a `StoreError`."""
        record = read_record(destination.run_dir)
        retired: dict[str, str | None] = dict.fromkeys(record.replaces)
        retired |= {
            x.rewind.key: x.rewind.folder for x in record.starts if x.rewind and x.rewind.key
        }
        try:
            with destination.open(record, retired) as copy:
                yield cls(destination, record, copy)
        except UserError:
            raise
        except Exception as error:
            raise StoreError(f"{destination.place}: {error}") from None

    def catch_up(self) -> None:
        """Send the metrics and scores that are there now, one batch in memory at a time."""
        batch = []
        for row in self._new_rows():
            for point in self._new_points(row):
                batch.append(point)
                if len(batch) == _BATCH:
                    self._send_metrics(batch)
                    batch = []
            self.step = row["step"]
        if batch:
            self._send_metrics(batch)
        path = self._run_dir / EVALUATIONS
        if path.exists() and (size := path.stat().st_size) != self._evaluations_size:
            self._send_scores(path)
            self._evaluations_size = size

    def send_status(self, abandoned: bool = False) -> None:
        """Send how the run stands. If no job holds it (`abandoned`), a running one was killed."""
        record, metrics = self._current_record(), self._run_dir / METRICS
        status: Status = "KILLED" if abandoned and record.status == "RUNNING" else record.status
        end_time = record.end_time or (metrics.stat().st_mtime if metrics.exists() else 0)
        self._destination.set_status(status, end_time)
        self.status = status

    def _current_record(self) -> RunRecord:
        record = read_record(self._run_dir)
        if (record.key, record.starts) != (self._record.key, self._record.starts):
            raise RestartedError(f"{self._run_dir} was resumed during the upload; sync again")
        return record

    def _new_rows(self) -> Iterator[Row]:
        if not (self._run_dir / METRICS).exists():
            return
        with (self._run_dir / METRICS).open("rb") as file:
            end = file.seek(0, 2)  # stop here, or a fast run could keep us for ever
            file.seek(self._offset)
            while self._offset < end:
                line = file.readline()
                if row := parse_row(line):
                    yield row
                elif not line.endswith(b"\n"):
                    return
                else:
                    self.damaged_lines += is_damaged(line)
                self._offset += len(line)

    def _new_points(self, row: Row) -> Iterator[Point]:
        numbers = {x: y for x, y in row.items() if type(y) in (int, float)}
        step, unix_time = numbers.pop("step"), numbers.pop(TIME, self._record.starts[0].unix_time)
        for name, value in numbers.items():
            name = self._destination.metric_name(name)
            if name not in self._last_steps or step > self._last_steps[name]:
                self._last_steps[name] = step
                yield Point(name, value, unix_time, step)

    def _send_metrics(self, points: list[Point]) -> None:
        progress = f"{len(self._record.starts)} {self.step}"
        self._send(points, {} if self.step is None else {_PROGRESS: progress})

    def _send_scores(self, path: Path) -> None:
        named, legal = list(_named_results(path)), self._destination.metric_name
        while batch := named[self._scored : self._scored + _RESULTS]:
            points = [
                Point(legal(kind + name), value, x[TIME], x["step"])
                for name, x in batch
                if x["score"] is not None
                for kind, value in _figures(x).items()
            ]
            self._scored += len(batch)
            self._send(points, {_SCORED: str(self._scored)})

    def _send(self, points: list[Point], marks: dict[str, str]) -> None:
        self._current_record()
        self._destination.write(points, marks)
        self.values += len(points)


def sync(destination: Destination) -> Upload:
    """Send whatever the destination lacks of its run, and return the finished upload."""
    with Upload.to(destination) as upload:
        upload.catch_up()
        upload.send_status(abandoned=lock_holder(destination.run_dir) is None)
    return upload


def _figures(result: Row) -> dict[str, float]:
    """A result's score and costs, by how their metrics' names begin."""
    costs = {f"{COSTS}{name}/": value for name, value in result.get(COST, {}).items()}
    return {SCORES: result["score"]} | costs


def _named_results(path: Path) -> Iterator[tuple[str, Row]]:
    """Each result with the end of its metrics' names. One with a new `basis` gets its own."""
    first: dict[str, str | None] = {}
    for row in read_rows(path):
        parts = (row["task"], variant(row), row["length"])
        name, basis = "/".join(map(str, filter(None, parts))), basis_of(row)
        is_other = row["score"] is not None and first.setdefault(row["task"], basis) != basis
        yield f"{name}/{basis}" if is_other else name, row
