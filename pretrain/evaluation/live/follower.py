"""The process that sees to a training run's due steps. It ends with its parent."""

import contextlib
import json
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from pretrain.config import Config
from pretrain.jobs import STEP_JOBS, StepJobs
from pretrain.pipeline.stages import evaluation_of
from pretrain.runs.backlog import ARCHIVE_VARIABLE, PendingEvaluation
from slurm_helpers import commands
from slurm_helpers.errors import SlurmError
from slurm_helpers.script import render

from .steps import (
    close_if_job_failed,
    evaluate_pending,
    fail,
    ready_evaluations,
    run_step,
    step_job,
)

_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_BETWEEN_SQUEUES = 60.0
_LONG_BACKLOG = 4


class _Queuer:
    """Gives each due step a Slurm job, and notices those that end with no results."""

    def __init__(self, plan: StepJobs, archive: Path) -> None:
        self._plan, self._archive = plan, archive
        self._jobs: dict[int, int] = {}  # by step: those that this process has seen queued
        self._looked, self._warned = -math.inf, False

    def queue(self, backlog: list[PendingEvaluation]) -> list[PendingEvaluation]:
        """Return those that Slurm does not take."""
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
        job, step = step_job(self._plan, pending, self._archive), pending.step
        if not pending.is_due:
            return
        if job.name in live:
            self._jobs[step] = live[job.name]
        elif step in self._jobs:
            if not close_if_job_failed(pending):
                log = job.log(self._jobs[step])
                fail(pending, f"its job was cancelled, or ran out of time; see {log}")
            return
        else:
            self._jobs[step] = job_id = commands.submit(render(job))
            print(f"Job {job_id} evaluates step {step:,}; log: {job.log(job_id)}", flush=True)
        if pending.job_id != self._jobs[step]:
            pending.note_job(self._jobs[step])


def follow(config: Config) -> NoReturn:
    archive = os.environ.get(ARCHIVE_VARIABLE)
    plan = StepJobs.model_validate_json(Path(STEP_JOBS).read_bytes()) if archive else None
    queuer = _Queuer(plan, Path(archive)) if plan and archive else None
    work, warned = plan.work if plan else evaluation_of(config, 0), False
    while True:
        backlog = ready_evaluations(config.run_dir)
        if len(backlog) >= _LONG_BACKLOG and not warned:
            warned = True
            print(
                f"warning: {len(backlog)} checkpoints are kept until they are evaluated. If the "
                "disk may fill up, raise evaluation.every or lower evaluation.samples.",
                file=sys.stderr,
            )
        if queuer:  # the chain's own jobs evaluate the last step
            backlog = queuer.queue([x for x in backlog if x.step < config.train.last_step])
        for pending in backlog[:1]:
            run_step(work.at(pending.step), _device(config) | {"OMP_NUM_THREADS": "1"})
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _device(config: Config) -> dict[str, str]:
    if (gpu := config.evaluation.gpu) is None:
        return {"CUDA_VISIBLE_DEVICES": ""}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[gpu] if visible else str(gpu)}


def _end_with_parent() -> None:
    os.read(0, 1)  # returns when the parent dies, however it dies
    os.killpg(os.getpid(), signal.SIGKILL)  # it leads a group, which has its evaluation


def _main() -> None:
    settings, finish = json.loads(sys.stdin.readline() or os._exit(1))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    config = Config(**settings)
    if finish:
        evaluate_pending(evaluation_of(config, 0), _device(config))
        os._exit(0)  # unloading torch would take a second
    os.nice(10)
    with contextlib.suppress(OSError):  # short of memory, Linux then kills it before a rank
        Path("/proc/self/oom_score_adj").write_text("1000")
    follow(config)


if __name__ == "__main__":
    _main()
