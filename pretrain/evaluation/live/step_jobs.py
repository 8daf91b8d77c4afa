"""Under Slurm, give each due step a job of its own."""

import dataclasses
import math
import os
import sys
import time
from pathlib import Path

from pydantic import BaseModel

from pretrain.evaluation.request import Evaluation
from pretrain.runs.backlog import PendingEvaluation
from slurm_helpers import commands
from slurm_helpers.errors import SlurmError
from slurm_helpers.job import Job, Shell
from slurm_helpers.script import render

from .steps import close_if_job_failed, give_up, pending_of

ARCHIVE_VARIABLE = "PRETRAIN_ARCHIVE"  # tells a submitted training where its frozen code is
STEP_JOBS = "step-jobs.json"  # in that archive
_SECONDS_BETWEEN_SQUEUES = 60.0


class StepJobs(BaseModel):
    """What `submit` leaves a training, so that it can queue the evaluation of any step."""

    work: Evaluation
    template: Job  # for the step of `work`. It has the names of its secrets, and no values.

    def job(self, step: int) -> Job:
        work, template = self.work.at(step), self.template
        label, archive = pending_of(work).label, Path(os.environ[ARCHIVE_VARIABLE])
        return dataclasses.replace(
            template,
            name=template.name.replace(pending_of(self.work).label, label, 1),
            command=[*template.command, f"--step={step}"],
            files=archive.with_name(label),
            archive=archive,
            progress=work.out / "*.jsonl",
            # The shell expands these, which JSON does not keep.
            task_environment={k: Shell(v) for k, v in template.task_environment.items()},
        )


class StepQueue:
    """Queues the steps' jobs, and notices those that end with no results."""

    def __init__(self) -> None:
        self.plan = StepJobs.model_validate_json(Path(STEP_JOBS).read_bytes())
        self._jobs: dict[int, int] = {}  # by step: those that this process has seen queued
        self._looked, self._warned = -math.inf, False

    def offer(self, backlog: list[PendingEvaluation]) -> list[PendingEvaluation]:
        """Queue the steps that have no job yet, and return those that Slurm does not take."""
        backlog = [x for x in backlog if not close_if_job_failed(x)]
        is_time = time.monotonic() > self._looked + _SECONDS_BETWEEN_SQUEUES
        if not any(is_time or x.step not in self._jobs for x in backlog):
            return []
        self._looked = time.monotonic()
        try:
            queued = commands.queue()
            own = [x.state for x in queued if str(x.id) == os.environ.get("SLURM_JOB_ID")]
            if own == ["RUNNING"]:  # otherwise `cancel` may be at work
                for pending in backlog:
                    self._queue(pending, {job.name: job.id for job in queued})
        except SlurmError as error:
            if not self._warned:
                print(
                    f"warning: this job cannot queue evaluations ({str(error).partition(';')[0]}). "
                    "Until it can, they run beside the training, on the CPU or on evaluation.gpu.",
                    file=sys.stderr,
                )
            self._warned = True
            return [x for x in backlog if x.step not in self._jobs]
        return []

    def _queue(self, pending: PendingEvaluation, live: dict[str, int]) -> None:
        job, step = self.plan.job(pending.step), pending.step
        if not pending.is_due:
            return
        if job.name in live:
            self._jobs[step] = live[job.name]
        elif step in self._jobs:
            if not close_if_job_failed(pending):
                log = job.log(self._jobs[step])
                give_up(pending, f"its job was cancelled, or ran out of time; see {log}")
            return
        else:
            self._jobs[step] = job_id = commands.submit(render(job))
            print(f"Job {job_id} evaluates step {step:,}; log: {job.log(job_id)}", flush=True)
        if pending.job_id != self._jobs[step]:
            pending.note_job(self._jobs[step])
