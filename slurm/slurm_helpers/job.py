"""What a job is: one command, run by srun as every task, and requeued until it succeeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

# What a task's exit status asks for. Any other failure is a crash, which is retried.
REFUSED = 2  # the input is wrong, so a retry would fail too
RESUME_ME = 75  # a signal came, and the work is saved; EX_TEMPFAIL in sysexits.h

# A secret travels under this prefix, so that it means nothing to sbatch or to the job's setup.
CARRIER = "JOB_SECRET_"


class Shell(str):
    """A word that the shell expands. Every other string stays text."""


@dataclass(frozen=True)
class Container:
    runtime: Literal["apptainer", "pyxis"]
    image: str
    mounts: Sequence[str] = ()
    gpus: bool = False


@dataclass(frozen=True)
class Job:
    name: str
    command: Sequence[str]
    files: Path
    """The log is this path plus `-ID.log`, and the journal this plus `-ID.journal`."""
    options: Sequence[str] = ()
    """For sbatch, as in `--nodes=2`."""
    cluster: str | None = None
    """Of a site that has several. Default: the one of the machine that queues it."""
    array: int | None = None
    """Run this many copies, numbered from 0 in `$SLURM_ARRAY_TASK_ID`."""
    setup: Sequence[str] = ()
    """Shell lines, run once on the first node."""
    environment: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str | None] = field(default_factory=dict)
    """More variables, which the script only names. None: as the job that queues this one has it."""
    container: Container | None = None
    archive: Path | None = None
    """A .tar.gz that each task unpacks into its working folder, which is local to its node."""
    task_environment: Mapping[str, str] = field(default_factory=dict)
    """Set in each task, where `$PWD` is its working folder."""
    warning: int = 300
    """Seconds before the time limit at which each task's command gets USR1."""
    retries: int = 3
    """The most requeues in a row that find no new progress."""
    progress: Path | None = None
    """A folder and then patterns, as in `out/a-*|*.b`. A new or grown match is progress."""

    @property
    def carried(self) -> dict[str, str]:
        """The variables that bring `secrets` to the script. Slurm keeps them through a requeue."""
        return {CARRIER + name: value for name, value in self.secrets.items() if value is not None}

    def log(self, job_id: int) -> str:
        """The path of the job's log, or for an array a pattern for its tasks' logs."""
        return f"{self.files}-{job_id}{'_*' if self.array else ''}.log"
