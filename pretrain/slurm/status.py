"""How a run or a sweep stands, from its folder and from Slurm's queue."""

import itertools
import shlex
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from pretrain.evaluation.store import RESULTS
from pretrain.runs.backlog import PendingEvaluation, read_backlog
from pretrain.runs.folder import FAILURE, IDENTITY, JOB_FILES, read_record
from pretrain.runs.lock import lock_holder
from pretrain.runs.metrics import last_rows
from pretrain.tables import aligned
from slurm_helpers import commands
from slurm_helpers.journal import Journal, log_tail, read_journals

from .record import Entry, Submission

_FAILURES = {
    "refused": "it refused its input, so it was not retried",
    "setup-failed": "a set-up line of the site failed",
    "gave-up": "it kept failing with no progress",
    "not-requeued": "Slurm did not requeue it; submit again to go on",
}


class StageStatus(NamedTuple):
    label: str
    state: str  # done, failed, cancelled, stopped, or Slurm's own word in lower case
    job_id: int | None = None
    restarts: int = 0
    detail: str = ""
    cause: str = ""


class RunStatus(NamedTuple):
    stages: list[StageStatus]
    step: int
    last_step: int
    loss: float | None
    seconds_left: float | None  # of training, at its recent pace


def run_status(
    run_dir: Path, queue_of: Callable[[str | None], list[commands.Queued]] = commands.queue
) -> RunStatus:
    submission, started = Submission.load(run_dir), (run_dir / IDENTITY).exists()
    if not submission.stages and not started:
        return RunStatus([StageStatus("train", "unsubmitted")], 0, 0, None, None)
    rows, last_step = last_rows(run_dir, 50), submission.last_step
    if is_local := started and not submission.trains:
        settings = read_record(run_dir).parameters()
        last_step = min(
            int(x) for x in (settings["train.steps"], settings["train.stop_after"]) if x != "None"
        )
    step = rows[-1]["step"] if rows else 0
    loss = next((row["loss"] for row in reversed(rows) if row.get("loss") is not None), None)
    paces = [
        (row["tokens"] - before["tokens"]) / row["tokens_per_second"]
        for before, row in itertools.pairwise([{"step": 0, "tokens": 0}, *rows])
        if row.get("tokens_per_second") and row["step"] == before["step"] + 1
    ]
    left = statistics.median(paces) * (last_step - step) if paces and step < last_step else None

    queue = queue_of(submission.cluster) if submission.stages else []
    stages = [_of_job(run_dir, entry, queue) for entry in submission.stages]
    backlog = [x for x in read_backlog(run_dir) if x.is_due or x.failure]
    if is_local:
        stages.append(_of_local_run(run_dir, step >= last_step))
        if not submission.stages and all(x.step != last_step for x in backlog):
            stages += _of_local_evaluations(run_dir, last_step)
    stages += [_of_pending(x, queue) for x in backlog]
    return RunStatus(stages, step, last_step, loss, left)


def describe(status: RunStatus) -> Iterator[str]:
    rows = [[x.label, x.state, x.job_id or "", x.restarts, x.detail] for x in status.stages]
    yield from aligned([["stage", "state", "job", "restarts", ""], *rows], right=(2, 3))
    if status.last_step or status.stages[0].state == "unsubmitted":  # not for `eval --site`
        yield f"\n{_progress(status)}"
    for stage in status.stages:
        if stage.cause:
            yield f"\n{stage.label}: {stage.cause}"


def describe_sweep(runs: dict[Path, RunStatus], own: list[StageStatus]) -> Iterator[str]:
    """A line for each run, with the stage that it has come to, and for the sweep's `own` jobs."""
    # Only the run that queued a shared preparation has its journal.
    every = [*own, *(stage for status in runs.values() for stage in status.stages)]
    failed = {x.job_id: x for x in every if x.job_id and x.state == "failed"}
    current = {
        run: _current([failed.get(x.job_id or 0, x) for x in status.stages])
        for run, status in runs.items()
    }
    lines = [(x.name, current[x], _progress(runs[x]) if runs[x].last_step else "") for x in runs]
    lines += [("the sweep", stage, "") for stage in own]
    rows = [
        [name, x.label, x.state, x.job_id or "", "; ".join(filter(None, (progress, x.detail)))]
        for name, x, progress in lines
    ]
    yield from aligned([["run", "stage", "state", "job", ""], *rows], right=(3,))
    counts = Counter(stage.state for stage in current.values())
    yield f"\nRuns: {', '.join(f'{count} {state}' for state, count in counts.most_common())}."
    yield from (f"\n{stage.label}: {stage.cause}" for stage in own if stage.cause)
    if run := next((x for x in runs if current[x].cause and current[x] in runs[x].stages), None):
        yield f"For a run's cause and log: pretrain status {shlex.quote(str(run))}"


def _current(stages: list[StageStatus]) -> StageStatus:
    """The stage that tells most: a failed one, a running one, the next one, or else the last."""
    left = [stage for stage in stages if stage.state != "done"] or stages[-1:]
    return min(left, key=lambda x: (x.state != "failed", x.state != "running"))


def _progress(status: RunStatus) -> str:
    parts = [f"step {status.step:,} of {status.last_step:,}"]
    if status.loss is not None:
        parts.append(f"loss {status.loss:.4f}")
    if status.seconds_left:
        parts.append(f"{timedelta(seconds=round(status.seconds_left))} of training left")
    return ", ".join(parts)


def _of_job(run_dir: Path, entry: Entry, queue: list[commands.Queued]) -> StageStatus:
    journals = read_journals(entry.files, entry.job_id) if entry.files and entry.job_id else []
    status = StageStatus(entry.label, "done", entry.job_id, sum(x.restarts for x in journals))
    live = [job for job in queue if (job.id, job.name) == (entry.job_id, entry.name)]
    if failed := next((journal for journal in journals if journal.failed), None):
        cause = _cause(run_dir, entry, failed)
        return status._replace(state="failed", detail=_FAILURES[failed.event], cause=cause)
    if live:
        job = next((job for job in live if job.state == "RUNNING"), live[0])
        detail = f"time limit in {job.time_left}" if job.state == "RUNNING" else job.reason
        hidden = ("None", "time limit in UNLIMITED", "time limit in NOT_SET")
        return status._replace(state=job.state.lower(), detail="" if detail in hidden else detail)
    if entry.output.exists() or (journals and all(x.event == "completed" for x in journals)):
        return status
    if not journals:
        return status._replace(state="cancelled", detail="it never started")
    last = next(journal for journal in journals if journal.event != "completed")
    notices = [line for line in log_tail(last.log) if "*** JOB" in line]  # Slurm's own
    return status._replace(
        state="stopped", detail="submit again to go on", cause="".join(notices[-1:])
    )


def _of_pending(pending: PendingEvaluation, queue: list[commands.Queued]) -> StageStatus:
    status = StageStatus(pending.label, "waiting", pending.job_id, detail="its checkpoint is kept")
    if not pending.is_due:
        return status._replace(state="failed", detail="", cause=pending.failure)
    if pending.job_id:
        name = next((job.name for job in queue if job.id == pending.job_id), "")
        entry = Entry(label=pending.label, name=name, output=pending.folder / "never")
        entry.job_id, entry.files = pending.job_id, pending.run_dir / JOB_FILES / pending.label
        if name or any(x.failed for x in read_journals(entry.files, pending.job_id)):
            return _of_job(pending.run_dir, entry, queue)
    if holder := lock_holder(pending.folder):
        return status._replace(state="running", detail=holder)
    return status


def _cause(run_dir: Path, entry: Entry, journal: Journal) -> str:
    lines = [x for x in log_tail(journal.log) if not x.startswith(("srun:", "slurmstepd"))]
    ours = [line for line in lines if line.startswith("pretrain ") and journal.event == "refused"]
    text = "\n".join(ours[-1:] or lines[-8:])
    failure = run_dir / FAILURE
    if entry.label == "train" and journal.event == "gave-up" and failure.exists():
        text = failure.read_text(errors="replace").partition("\n")[2].strip()
    return f"{journal.ending}; see {journal.log}\n{text}"


def _of_local_run(run_dir: Path, finished: bool) -> StageStatus:
    status = StageStatus("train", "done", restarts=len(read_record(run_dir).starts) - 1)
    if job := lock_holder(run_dir):
        return status._replace(state="running", detail=job)
    if (run_dir / FAILURE).exists():
        return status._replace(
            state="failed", cause=(run_dir / FAILURE).read_text(errors="replace").strip()
        )
    return status if finished else status._replace(state="stopped", detail="train again to go on")


def _of_local_evaluations(run_dir: Path, step: int) -> Iterator[StageStatus]:
    """The evaluations that a sweep on this machine has begun, and not finished."""
    for folder in sorted(run_dir.glob(f"evaluation-{step}-*/")):
        if holder := lock_holder(folder):
            yield StageStatus("evaluate", "running", detail=holder)
        elif not (folder / RESULTS).exists():
            detail = f"sweep again to go on, or remove {folder.name}"
            yield StageStatus("evaluate", "stopped", detail=detail)
