"""Send a run's metrics, parameters and status to MLflow.

A value's timestamp comes from its row, so the store drops what two uploaders both send.
"""

import contextlib
import functools
import re
import shlex
import socket
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pretrain.errors import UserError
from pretrain.runs.folder import RunRecord, Status
from pretrain.runs.lock import lock_holder

from .address import Address, default_address
from .destination import Copy, Destination, Point
from .store import connected

_KEY_TAG = "decay_pretrain.run"
_LONGEST_VALUE = 6000


class MLflow(Destination):
    name = "MLflow"

    def __init__(self, run_dir: Path, address: Address, experiment: str | None = None) -> None:
        self.run_dir, self.place = run_dir, address.shown
        self._address, self._experiment = address, experiment

    @contextlib.contextmanager
    def open(self, record: RunRecord, retired: dict[str, str | None]) -> Iterator[Copy]:
        run_dir, name = self.run_dir, self._experiment
        is_own = self._address in map(default_address, (run_dir, run_dir.parent))  # or a sweep's
        elsewhere = record.starts[-1].host != socket.gethostname()
        if is_own and elsewhere and (job := lock_holder(run_dir)):
            raise UserError(
                f"{run_dir} is in use by {job}, and its SQLite store is not safe to write from two "
                "nodes; wait for that job, or give a server with --uri"
            )
        with connected(self._address) as client:
            name = _own_experiment(client, record, run_dir) if name is None else name
            experiment = _open_experiment(client, name)
            run = _find_or_create_run(client, experiment, record, retired, run_dir.resolve().name)
            self._client, self._run_id = client, run.info.run_id
            _send_settings(client, run, record)
            last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
            yield Copy(self._run_id, run.data.tags, last_steps)

    def write(self, points: Sequence[Point], marks: dict[str, str]) -> None:
        from mlflow.entities import Metric, RunTag

        metrics = [Metric(x.name, x.value, round(1000 * x.unix_time), x.step) for x in points]
        tags = [RunTag(*mark) for mark in marks.items()]
        self._client.log_batch(self._run_id, metrics, tags=tags, synchronous=True)

    def set_status(self, status: Status, end_time: float) -> None:
        if status == "RUNNING":
            self._client.update_run(self._run_id, status=status)
        else:
            self._client.set_terminated(self._run_id, status, round(1000 * end_time))

    def metric_name(self, name: str) -> str:
        return _mlflow_name(name)


def _send_settings(client: Any, run: Any, record: RunRecord) -> None:
    """Send the first start's settings as parameters, which cannot change, and changes as tags."""
    from mlflow.entities import Param, RunTag

    first = {_mlflow_name(key): str(value) for key, value in record.starts[0].changes.items()}
    params = [Param(k, v[:_LONGEST_VALUE]) for k, v in first.items() if k not in run.data.params]
    changed = {k: v for k, v in _tags(record).items() if run.data.tags.get(k) != v}
    tags = [RunTag(key, value[:_LONGEST_VALUE]) for key, value in changed.items()]
    client.log_batch(run.info.run_id, params=params, tags=tags, synchronous=True)


def _own_experiment(client: Any, record: RunRecord, run_dir: Path) -> str:
    """The experiment that already holds the run, since MLflow moves none; else the last named."""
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
    """Find or create the experiment, and return its id."""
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


def _find_or_create_run(
    client: Any, experiment_id: str, record: RunRecord, retired: dict[str, str | None], name: str
) -> Any:
    with_key = functools.partial(_runs_with_key, client, experiment_id)
    if not (runs := with_key(record.key)):
        for old, folder in ((run, y) for x, y in retired.items() for run in with_key(x)):
            if folder is None:
                client.delete_run(old.info.run_id)
            else:
                status = "KILLED" if old.info.status == "RUNNING" else old.info.status
                stem = old.info.run_name.removesuffix(f"/{folder}")
                client.update_run(old.info.run_id, status, f"{stem}/{folder}")
        began = round(1000 * record.starts[0].unix_time)
        made = client.create_run(experiment_id, began, {_KEY_TAG: record.key}, name)
        runs = with_key(record.key) or [made]
    for twin in runs[1:]:  # two uploaders began at once, and both choose the same run to keep
        client.delete_run(twin.info.run_id)
    return client.get_run(runs[0].info.run_id)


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
    """Make a name legal in MLflow, which refuses a whole batch for one that is not."""
    irregular = {"", ".", ".."} & set(name.split("/")) or name.startswith("..")
    if re.fullmatch(r"[\w./ :-]{1,250}", name) and not irregular:
        return name
    plain = re.sub(r"[^\w-]" if irregular else r"[^\w./ :-]", "_", name)
    return f"{plain[:240]}-{zlib.crc32(name.encode(errors='replace')):08x}"
