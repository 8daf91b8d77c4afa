"""`backlog/`: the steps that `evaluation.every` has asked for, and how each one stands.

A step is due from just before its checkpoint is written until it has results or has failed for
good. Only files say so, which is why a stop, a kill or a requeue loses nothing.
"""

import shutil
from pathlib import Path
from typing import NamedTuple

from data_prep.atomic import atomic_file
from pretrain.checkpoint.paths import checkpoint_path

BACKLOG = "backlog"
EXPORT_CACHE = "export-cache"  # in a run's folder
_DUE, _FAILED, _JOB = "due", "failed", "job"


class PendingEvaluation(NamedTuple):
    """A step that `evaluation.every` has asked for. Its state lies in its folder."""

    run_dir: Path
    step: int

    @property
    def folder(self) -> Path:
        """The step's folder in the backlog. Whoever evaluates the step holds its lock."""
        return self.run_dir / BACKLOG / str(self.step)

    @property
    def label(self) -> str:
        return f"eval_{self.step}"

    @property
    def is_due(self) -> bool:
        return (self.folder / _DUE).exists()

    @property
    def is_saved(self) -> bool:
        return checkpoint_path(self.run_dir, self.step).exists()

    @property
    def failure(self) -> str:
        return self._read(_FAILED)

    @property
    def job_id(self) -> int | None:
        text = self._read(_JOB)
        return int(text) if text.isdecimal() else None

    def open(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in (_FAILED, _JOB):  # of an earlier try
            (self.folder / name).unlink(missing_ok=True)
        self._write(_DUE, "")

    def note_job(self, job_id: int) -> None:
        self._write(_JOB, str(job_id))

    def close(self, failure: str = "") -> None:
        """Let go of the checkpoint, and remove the export that was made to evaluate it."""
        if failure:
            self._write(_FAILED, failure)
        name = checkpoint_path(self.run_dir, self.step).name
        for export in self.run_dir.glob(f"{EXPORT_CACHE}/{name}-*"):
            shutil.rmtree(export, ignore_errors=True)
        (self.folder / _DUE).unlink(missing_ok=True)

    def _read(self, name: str) -> str:
        try:
            return (self.folder / name).read_text(encoding="utf-8", errors="replace").strip()
        except FileNotFoundError:
            return ""

    def _write(self, name: str, text: str) -> None:
        with atomic_file(self.folder / name) as file:
            file.write(text.encode(errors="replace"))


def read_backlog(run_dir: Path) -> list[PendingEvaluation]:
    """Every step in the backlog, oldest first, whether due or closed."""
    names = (path.name for path in run_dir.glob(f"{BACKLOG}/*/"))
    return sorted(PendingEvaluation(run_dir, int(name)) for name in names if name.isdecimal())


def due_evaluations(run_dir: Path) -> list[PendingEvaluation]:
    return [pending for pending in read_backlog(run_dir) if pending.is_due]


def due_steps(run_dir: Path) -> set[int]:
    return {pending.step for pending in due_evaluations(run_dir)}


def forget_after(run_dir: Path, step: int) -> None:
    """Drop the later steps, which will be asked for again. One in flight loses its lock."""
    for pending in read_backlog(run_dir):
        if pending.step > step:
            pending.close()
            shutil.rmtree(pending.folder, ignore_errors=True)
