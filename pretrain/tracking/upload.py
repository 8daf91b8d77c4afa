"""Bring a run's copy in MLflow up to date with its folder.

MLflow cannot remove a value, so none may be sent twice. Three things see to that. Each metric goes
in order of step, and only past the last step that MLflow has of it. Its timestamp comes from the
row, so the store drops what two uploaders both send. And all state is in the store itself.
"""

import functools
import math
import re
import shlex
import socket
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.errors import UserError
from pretrain.runs.evaluations import EVALUATIONS, basis_of, variant
from pretrain.runs.folder import RunRecord, read_record
from pretrain.runs.lock import lock_holder
from pretrain.runs.metrics import METRICS, TIME, end_of_step, parse_row
from pretrain.runs.rows import Row, is_damaged, read_rows

from .address import OFF, choose_address, default_address
from .store import StoreError, connected

_KEY_TAG = "decay_pretrain.run"
_PROGRESS_TAG = "decay_pretrain.uploaded"  # "STARTS STEP": whole up to STEP, as of so many starts
_EVALUATIONS_TAG = "decay_pretrain.evaluations"  # how many results have been sent
_BATCH = 999  # with the tag, the most that one request takes
_LONGEST_VALUE = 6000


class RestartedError(UserError):
    """Another job has opened the folder, and may have rewound the rows that we were reading."""


class Synced(NamedTuple):
    uri: str
    run_id: str
    status: str
    step: int | None
    values: int
    damaged_lines: int


def sync(run_dir: Path, uri: str | None = None, experiment: str | None = None) -> Synced:
    """Upload whatever the store lacks of the run. docs/tracking.md gives the defaults."""
    record = read_record(run_dir)
    address = choose_address(run_dir, uri, record.tracking_uri)
    if address is None:
        raise UserError(f"the tracking URI is `{OFF}`; give another with --uri")
    elsewhere = record.starts[-1].host != socket.gethostname()
    is_own = address in (default_address(run_dir), default_address(run_dir.parent))  # a sweep's
    if is_own and elsewhere and (job := lock_holder(run_dir)):
        raise UserError(
            f"{run_dir} is in use by {job}, and its SQLite store is not safe to write from two "
            "nodes; wait for that job, or give a server with --uri"
        )
    try:
        with connected(address) as client:
            upload = Upload(client, run_dir, experiment)
            upload.catch_up()
            upload.send_evaluations()
            status = upload.send_status(abandoned=lock_holder(run_dir) is None)
    except StoreError as error:
        raise StoreError(
            f"cannot upload to {error}. Mend that, or give another --uri or --experiment, and sync "
            "again: it goes on where it stopped"
        ) from None
    return Synced(address.shown, upload.run_id, status, upload.step, upload.values, upload.damaged)


class Upload:
    """One connection's work. After any error, make another."""

    def __init__(self, client: Any, run_dir: Path, experiment: str | None = None) -> None:
        self._client, self._run_dir = client, run_dir
        self._record = record = read_record(run_dir)
        name = _own_experiment(client, record, run_dir) if experiment is None else experiment
        run = _find_or_create_run(client, _open_experiment(client, name), record, run_dir)
        self.run_id: str = run.info.run_id
        self.values = self.damaged = 0
        self._send_description(run)
        self._evaluations = int(run.data.tags.get(_EVALUATIONS_TAG, 0))
        self._evaluations_size = 0
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self.step: int | None = None
        self._offset = 0
        if progress := run.data.tags.get(_PROGRESS_TAG):
            starts, step = map(int, progress.split())
            self.step = min([step, *(start.step for start in record.starts[starts:])])
            with (run_dir / METRICS).open("rb") as file:
                self._offset = end_of_step(file, self.step)

    def catch_up(self) -> None:
        """Send the rows that are there now, one batch in memory at a time."""
        batch = []
        for row in self._new_rows():
            for metric in self._new_metrics(row):
                batch.append(metric)
                if len(batch) == _BATCH:
                    self._send(batch)
                    batch = []
            self.step = row["step"]
        if batch:
            self._send(batch)

    def send_evaluations(self) -> None:
        from mlflow.entities import Metric, RunTag

        path = self._run_dir / EVALUATIONS
        if not path.exists() or (size := path.stat().st_size) == self._evaluations_size:
            return
        for count, (name, row) in enumerate(_named_evaluations(self._run_dir), 1):
            if count > self._evaluations and row["score"] is not None:
                metric = Metric(
                    _mlflow_name(name), row["score"], round(1000 * row[TIME]), row["step"]
                )
                tags = [RunTag(_EVALUATIONS_TAG, str(count))]
                self._client.log_batch(self.run_id, [metric], tags=tags, synchronous=True)
                self.values, self._evaluations = self.values + 1, count
        self._evaluations_size = size

    def send_status(self, abandoned: bool = False) -> str:
        """`abandoned` tells that no job holds the folder, so a run that never ended was killed."""
        record = self._current_record()
        status = "KILLED" if abandoned and record.status == "RUNNING" else record.status
        if status == "RUNNING":
            self._client.update_run(self.run_id, status=status)
        else:
            metrics = self._run_dir / METRICS
            end = record.end_time or (metrics.stat().st_mtime if metrics.exists() else 0)
            self._client.set_terminated(self.run_id, status, round(1000 * end))
        return status

    def _current_record(self) -> RunRecord:
        record = read_record(self._run_dir)
        if (record.key, record.starts) != (self._record.key, self._record.starts):
            raise RestartedError(f"{self._run_dir} was resumed during the upload; sync again")
        return record

    def _new_rows(self) -> Iterator[dict[str, Any]]:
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
                    self.damaged += is_damaged(line)
                self._offset += len(line)

    def _new_metrics(self, row: dict[str, Any]) -> Iterator[Any]:
        from mlflow.entities import Metric

        step = row["step"]
        numbers = {x: y for x, y in row.items() if type(y) in (int, float) and x != "step"}
        timestamp = round(1000 * numbers.pop(TIME, self._record.starts[0].unix_time))
        for name, value in numbers.items():
            key = _mlflow_name(name)
            if step > self._last_steps.get(key, -math.inf):
                self._last_steps[key] = step
                yield Metric(key, value, timestamp, step)

    def _send(self, metrics: list[Any]) -> None:
        from mlflow.entities import RunTag

        progress = f"{len(self._current_record().starts)} {self.step}"
        tags = [] if self.step is None else [RunTag(_PROGRESS_TAG, progress)]
        self._client.log_batch(self.run_id, metrics, tags=tags, synchronous=True)
        self.values += len(metrics)

    def _send_description(self, run: Any) -> None:
        from mlflow.entities import Param, RunTag

        # A parameter cannot change, so the run keeps its first ones and tags tell the rest.
        first = {_mlflow_name(key): value for key, value in self._record.starts[0].changes.items()}
        params = [
            Param(key, str(value)[:_LONGEST_VALUE])
            for key, value in first.items()
            if key not in run.data.params
        ]
        tags = [
            RunTag(key, value[:_LONGEST_VALUE])
            for key, value in _tags(self._record).items()
            if run.data.tags.get(key) != value
        ]
        self._client.log_batch(self.run_id, params=params, tags=tags, synchronous=True)


def _named_evaluations(run_dir: Path) -> Iterator[tuple[str, Row]]:
    """Each result with its metric's name. One with a new `basis` gets a name of its own."""
    first: dict[str, str | None] = {}
    for row in read_rows(run_dir / EVALUATIONS):
        parts = ("eval", row["task"], variant(row), row["length"])
        name, basis = "/".join(map(str, filter(None, parts))), basis_of(row)
        is_other = row["score"] is not None and first.setdefault(row["task"], basis) != basis
        yield f"{name}/{basis}" if is_other else name, row


def _own_experiment(client: Any, record: RunRecord, run_dir: Path) -> str:
    """The one that the last start named, unless the run is in an earlier one: MLflow moves none."""
    names = (start.changes.get("tracking.experiment") for start in record.starts)
    *earlier, last = (x for x in names if x is not None)
    for name in earlier:
        found = client.get_experiment_by_name(name)
        if name != last and found and _runs_with_key(client, found.experiment_id, record.key):
            command = shlex.join(["pretrain", "sync", str(run_dir), "--experiment", last])
            print(f"MLflow keeps the run in {name}. To copy it: {command}", file=sys.stderr)
            return name
    return last


def _open_experiment(client: Any, name: str) -> str:
    """Its id. It is made if need be."""
    from mlflow.exceptions import MlflowException

    if (experiment := client.get_experiment_by_name(name)) is None:
        try:
            return client.create_experiment(name)
        except MlflowException:
            if (experiment := client.get_experiment_by_name(name)) is None:
                raise  # else a run beside us was quicker
    if experiment.lifecycle_stage != "active":
        raise ValueError(f"the experiment {name} is deleted; restore it in MLflow")
    return experiment.experiment_id


def _runs_with_key(client: Any, experiment_id: str, key: str) -> list[Any]:
    runs = client.search_runs([experiment_id], f"tags.`{_KEY_TAG}` = '{key}'")
    return sorted(runs, key=lambda run: run.info.run_id)


def _find_or_create_run(client: Any, experiment_id: str, record: RunRecord, run_dir: Path) -> Any:
    with_key = functools.partial(_runs_with_key, client, experiment_id)
    if not (runs := with_key(record.key)):
        for key in record.replaces:
            for run in with_key(key):
                client.delete_run(run.info.run_id)
        for rewind in filter(None, (start.rewind for start in record.starts)):
            for run in with_key(rewind.key) if rewind.key else ():
                _retire(client, run, rewind.folder)
        began = round(1000 * record.starts[0].unix_time)
        tags = {_KEY_TAG: record.key}
        made = client.create_run(experiment_id, began, tags, run_dir.resolve().name)
        runs = with_key(record.key) or [made]
    for twin in runs[1:]:  # two uploaders began at once, and both choose the same run to keep
        client.delete_run(twin.info.run_id)
    return client.get_run(runs[0].info.run_id)


def _retire(client: Any, run: Any, folder: str) -> None:
    """Name the run that a rewind left behind after the folder that now holds it."""
    name = run.info.run_name.removesuffix(f"/{folder}")
    status = "KILLED" if run.info.status == "RUNNING" else run.info.status
    client.update_run(run.info.run_id, status, f"{name}/{folder}")


def _tags(record: RunRecord) -> dict[str, str]:
    tags, values = {}, record.parameters()
    for number, changes in enumerate(record.changes(), 1):
        start = record.starts[number]
        if start.rewind:
            changes.insert(0, f"rewound, with the later steps in {start.rewind.folder}")
        if changes:
            tags[f"resume.{number}"] = f"from step {start.step}; {'; '.join(changes)}"
    if (group := values.get("tracking.group")) not in (None, "None"):
        tags["group"] = str(group)
    if commit := values.get("code.commit"):
        tags["mlflow.source.git.commit"] = commit
    return tags


@functools.lru_cache(maxsize=1 << 16)
def _mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one odd name, and users name their sources."""
    irregular = {"", ".", ".."} & set(name.split("/")) or name.startswith("..")
    if re.fullmatch(r"[\w./ :-]{1,250}", name) and not irregular:
        return name
    plain = re.sub(r"[^\w-]" if irregular else r"[^\w./ :-]", "_", name)
    return f"{plain[:240]}-{zlib.crc32(name.encode(errors='replace')):08x}"
