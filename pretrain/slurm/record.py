"""`slurm/jobs.json`: the stages of a run's last submission, and the job that each one got."""

import contextlib
import hashlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from data_prep.atomic import atomic_file
from pretrain.errors import UserError
from pretrain.runs.folder import IDENTITY, JOB_FILES


class Entry(BaseModel):
    label: str
    name: str
    output: Path
    job_id: int | None = None
    files: Path | None = None
    """The job's log and journal begin with this path."""


class Submission(BaseModel):
    format_version: Literal[1] = 1
    frozen: str = ""
    """A digest of the config that the jobs run, and the training's flags; or a sweep's baseline."""
    cluster: str | None = None
    last_step: int = 0
    behind: Path | None = None
    """The run whose end it was queued to wait for."""
    stages: list[Entry] = []
    pins: list[Path] = []
    """The files that keep the checkpoints which its jobs will read."""

    @property
    def trains(self) -> bool:
        return any(entry.label == "train" for entry in self.stages)

    @classmethod
    def load(cls, run_dir: Path) -> "Submission":
        path = record_path(run_dir)
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()
        except ValidationError:
            raise UserError(
                f"{path} is damaged, or of a later release; remove it, and submit again"
            ) from None

    def release_pins(self, keep: Collection[Path] = ()) -> None:
        for file in set(self.pins).difference(keep):
            with contextlib.suppress(OSError):  # its job may have removed it
                file.unlink()

    def save(self, run_dir: Path) -> None:
        with atomic_file(record_path(run_dir)) as file:
            file.write(self.model_dump_json(indent=1).encode())


def record_path(folder: Path) -> Path:
    return folder / JOB_FILES / "jobs.json"


def owner_key(folder: Path) -> str:
    """A digest of the folder's path, which ends the name of each of its jobs."""
    return hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:12]


def runs_in(folder: Path) -> list[Path]:
    """The run itself, or the runs of a sweep."""

    def is_run(path: Path) -> bool:
        return (path / IDENTITY).exists() or any(path.glob(f"{JOB_FILES}/frozen-*"))

    if (folder / IDENTITY).exists() or Submission.load(folder).trains:
        return [folder]
    # A sweep's folder has an archive too, after `submit --prepare-only` or `--dry-run` on it.
    runs = sorted(filter(is_run, folder.glob("*/"))) or [folder] * is_run(folder)
    if not runs:
        raise UserError(f"{folder} has been neither submitted nor trained; give a run's run_dir")
    return runs


def job_owners(folder: Path) -> list[Path]:
    """The folders with jobs: `runs_in`, and then a sweep's own, if any was queued for it."""
    runs = runs_in(folder)
    return runs + [folder] * (folder not in runs and bool(Submission.load(folder).stages))
