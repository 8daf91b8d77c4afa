"""Read what a job's script noted. It outlasts Slurm's memory, and `sacct` may be absent."""

import glob
import signal
from pathlib import Path
from typing import NamedTuple

_FAILURES = ("setup-failed", "refused", "gave-up", "not-requeued")


class Journal(NamedTuple):
    """How one job, or one task of an array, last stood, as its script noted."""

    log: Path
    restarts: int
    event: str
    """The last: started, completed, terminated, interrupted, crashed, or one of the failures."""
    status: int
    """The exit status that came with it."""

    @property
    def failed(self) -> bool:
        return self.event in _FAILURES

    @property
    def ending(self) -> str:
        if self.status - 128 in set(signal.Signals):
            return f"killed by {signal.Signals(self.status - 128).name}"
        return f"exit status {self.status}"


def read_journals(files: Path, job_id: int) -> list[Journal]:
    """Read a job's journal, or one for each task of an array that has started."""
    stem = f"{glob.escape(files.name)}-{job_id}"
    paths = [*files.parent.glob(f"{stem}.journal"), *files.parent.glob(f"{stem}_*.journal")]
    return [_read(path) for path in sorted(paths)]


def _read(path: Path) -> Journal:
    restarts, event, status = 0, "started", 0
    for line in path.read_text(errors="replace").split("\n")[:-1]:  # the last may be cut off
        event, number, *_ = (*line.split(" "), "")
        status = int(number) if number.isdecimal() else 0
        if event == "started":
            restarts, status = status, 0
    return Journal(path.with_suffix(".log"), restarts, event, status)


def log_tail(log: Path) -> list[str]:
    """The last lines of a log, which may be huge or missing."""
    if not log.exists():
        return []
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 16384))
        return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
