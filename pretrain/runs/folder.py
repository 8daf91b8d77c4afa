"""A run's own files: its identity and history, its settings, and why it failed."""

import os
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, Field, ValidationError, field_validator

from data_prep.atomic import atomic_file
from pretrain.checkpoint.phases import Phase
from pretrain.config import Config
from pretrain.config.redaction import redacted_setting
from pretrain.config.run import flattened, implied_settings
from pretrain.errors import Failure, UserError

from .code_version import code_version
from .metrics import METRICS, last_rows

IDENTITY, SETTINGS = "run.json", "config.yaml"
FAILURE, STACKS, SKIPPED = "failure.txt", ".stacks", "skipped_batches.jsonl"
JOB_FILES = "slurm"  # the folder of its jobs' scripts, logs and frozen code
Status = Literal["RUNNING", "FINISHED", "KILLED", "FAILED"]


class Rewind(BaseModel):
    """A return to an earlier step, and where the steps after it were put."""

    step: int
    folder: str
    """The subfolder that holds the run as it was."""
    key: str | None
    """The abandoned MLflow run's key. None if this folder is a copy, and the run another's."""


class Start(BaseModel):
    """One job's start on the run."""

    step: int
    unix_time: float
    host: str
    changes: dict[str, str | None]
    """Parameters changed since the previous start (all, at the first). None marks a removed key."""
    asked_to_rewind: int | None = None
    """The step given as `--rewind`, even if a requeue only repeated the flag."""
    rewind: Rewind | None = None

    @field_validator("changes")
    @classmethod
    def _without_secrets(cls, changes: dict[str, str | None]) -> dict[str, str | None]:
        """Redact the secrets that a stored record may hold, before an upload spreads them."""
        return {key: redacted_setting(key, value) for key, value in changes.items()}


class RunRecord(BaseModel):
    """`run.json`: with the metrics, all that an upload needs."""

    format_version: Literal[1]
    key: str = Field(pattern=r"^[0-9a-f]{32}$")
    starts: list[Start] = Field(min_length=1)
    replaces: list[str] = []
    """The keys of equal runs in this folder that died before their first checkpoint."""
    status: Status = "RUNNING"
    end_time: float | None = None
    tracking_uri: str | None = None
    """MLflow's URI, without credentials. None is the folder's own store."""
    phases: list[Phase] = []
    """The phases at the last start, for steps with no checkpoint yet. A resume never reads them."""
    rewinding: Rewind | None = None
    """A rewind that is under way or was interrupted. The next start finishes it."""
    reached: int = 0
    """The furthest step that was dropped to be repeated. MLflow may have the steps up to it."""

    def parameters(self) -> dict[str, str]:
        """The run's settings at its last start, as texts by dotted key."""
        latest = {key: value for start in self.starts for key, value in start.changes.items()}
        return {key: value for key, value in latest.items() if value is not None}

    def rewind_targets(self) -> set[int]:
        """The steps that the run has been rewound to, less those abandoned since."""
        targets = set[int]()
        for start in self.starts:
            targets = {step for step in targets if step <= start.step}
            if start.rewind or start.asked_to_rewind == start.step:
                targets.add(start.step)
        return targets | {self.rewinding.step} if self.rewinding else targets

    def changes(self) -> Iterator[list[str]]:
        """Yield what each start after the first changed, as `key: old -> new`."""
        values: dict[str, Any] = upgraded_parameters(self.starts[0].changes)
        for start in self.starts[1:]:
            yield [f"{key}: {values.get(key)} -> {new}" for key, new in start.changes.items()]
            values |= start.changes


def check_run_folder(run_dir: Path) -> None:
    existing = next(path for path in (run_dir, *run_dir.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(
            f"run_dir: {existing} is not a folder that you can write to; choose another"
        )
    if (run_dir / IDENTITY).exists():
        read_record(run_dir)
        return
    for path in (run_dir / SETTINGS, run_dir / METRICS):
        if path.exists():
            raise UserError(f"run_dir: the run would overwrite {path}; choose another folder")


def check_fresh_start(run_dir: Path) -> None:
    """Refuse to start anew in a folder that has lost its checkpoints: its metrics would go."""
    if (run_dir / IDENTITY).exists() and (rows := last_rows(run_dir, 1)):
        record = read_record(run_dir)
        # The second save waits for the first, so a job that got past it has had a checkpoint.
        has_saved = rows[0]["step"] > 2 * int(record.parameters()["checkpoint.every"])
        if has_saved or record.status == "FINISHED" or any(x.step for x in record.starts):
            raise UserError(
                f"{run_dir} has been trained, and its checkpoints are gone; bring them back, "
                "remove the folder, or choose another run_dir"
            )


def open_run_folder(
    config: Config,
    step: int,
    phases: Sequence[Phase] = (),
    asked_to_rewind: int | None = None,
) -> RunRecord:
    """Record a start from `step`. `go_back` has cleared the folder of later steps."""
    run_dir = config.run_dir
    run_dir.mkdir(parents=True, exist_ok=True)
    parameters = {key: str(value) for key, value in flattened(config.record()).items()}
    fingerprints = {name: x.fingerprint for last in phases[-1:] for name, x in last.sources.items()}
    parameters |= flattened({"code": code_version(), "fingerprint": fingerprints})
    previous = read_record(run_dir) if (run_dir / IDENTITY).exists() else None
    record = (
        _next_record(run_dir, previous, step, parameters)
        if previous
        else _new_record(step, parameters)
    )
    record.phases, record.starts[-1].asked_to_rewind = list(phases), asked_to_rewind
    write_record(run_dir, record)  # first: without it, the other files would look like a stranger's
    (run_dir / METRICS).open("ab").close()
    _replace(run_dir / SETTINGS, yaml.safe_dump(config.record(), sort_keys=False))
    return record


def read_record(run_dir: Path) -> RunRecord:
    path = run_dir / IDENTITY
    try:
        return RunRecord.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{run_dir} has no {IDENTITY}; give the run_dir of a run") from None
    except (ValidationError, UnicodeError):
        raise UserError(
            f"{path} is damaged, or not of format version 1; restore it, or use the release "
            "that wrote it"
        ) from None


def write_record(run_dir: Path, record: RunRecord) -> None:
    _replace(run_dir / IDENTITY, record.model_dump_json(indent=1))


def record_failure(run_dir: Path, failure: Failure) -> bool:
    """Keep the job's first failure. Return False if another rank's came before this one."""
    try:
        with (run_dir / FAILURE).open("x", encoding="utf-8") as file:
            file.write(f"exit code {failure.code}\n{failure.report}\n")
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def upgraded_parameters(stored: dict[str, Any]) -> dict[str, str]:
    """Parameters from run.json, with their `implied_settings` filled in."""
    return stored | {key: str(value) for key, value in implied_settings(stored).items()}


def _start(step: int, before: dict[str, str], now: dict[str, str]) -> Start:
    changes = {key: now.get(key) for key in before | now if before.get(key) != now.get(key)}
    return Start(step=step, unix_time=time.time(), host=socket.gethostname(), changes=changes)


def _new_record(step: int, parameters: dict[str, str]) -> RunRecord:
    return RunRecord(format_version=1, key=uuid.uuid4().hex, starts=[_start(step, {}, parameters)])


def _next_record(
    run_dir: Path, previous: RunRecord, step: int, parameters: dict[str, str]
) -> RunRecord:
    start = _start(step, upgraded_parameters(previous.parameters()), parameters)
    if step == 0:
        # A new MLflow run: the model may differ from the last, and MLflow cannot delete a value.
        record = _new_record(step, parameters)
        record.starts[0].rewind = previous.rewinding
        if not (start.changes or previous.rewinding or previous.status == "FINISHED"):
            record.replaces = [*previous.replaces, previous.key]
        return record
    start.rewind = previous.rewinding  # then too: the old MLflow run has the steps set aside
    record = RunRecord(format_version=1, key=uuid.uuid4().hex, starts=[*previous.starts, start])
    if not (start.rewind or is_copy(run_dir, previous)):
        record.key, record.reached = previous.key, previous.reached
        record.replaces = previous.replaces
    return record


def is_copy(run_dir: Path, record: RunRecord) -> bool:
    """Whether the folder is a copy of a run that still exists, and has not just moved."""
    origin = Path(record.parameters().get("run_dir", run_dir))
    try:
        return not origin.samefile(run_dir) and read_record(origin).key == record.key
    except (OSError, UserError):
        return False


def _replace(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())
