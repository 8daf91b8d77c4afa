"""The failures that the command reports in its own words."""

from typing import NamedTuple

from slurm_helpers import job

# The exit codes that a job's script acts on.
USER_ERROR, RESUME_ME = job.REFUSED, job.RESUME_ME


class Failure(NamedTuple):
    """Why a process is about to exit: its exit code, and the message for the user."""

    code: int
    report: str


class UserError(Exception):
    """Says what is wrong, where, and how to mend it. The command prints it and exits 2."""


class RankError(RuntimeError):
    """A rank crashed or was killed. The message is the first cause."""


class StoppedError(Exception):
    """A signal ended the run early, with nothing lost. The command exits with `RESUME_ME`."""
