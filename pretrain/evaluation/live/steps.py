"""Work off a run's due steps: each as a Slurm job, or in a process of its own."""

import dataclasses
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import yaml

from pretrain.checkpoint.paths import checkpoint_paths, step_of
from pretrain.checkpoint.saving import prune
from pretrain.config.run import CheckpointConfig
from pretrain.errors import USER_ERROR, StoppedError, UserError
from pretrain.evaluation.store import RESULTS
from pretrain.jobs import STEP_JOBS, EvaluateSettings, StepJobs
from pretrain.pipeline.stages import Stage
from pretrain.runs.backlog import PendingEvaluation, due_evaluations
from pretrain.runs.folder import SETTINGS
from pretrain.runs.lock import lock_holder, locked_in_turn
from pretrain.runs.pins import protected_steps
from pretrain.runs.rows import read_rows
from pretrain.signals import stop_requested
from pretrain.slurm.record import FOLDER
from pretrain.slurm.resources import slurm_job
from slurm_helpers.job import Job
from slurm_helpers.journal import log_tail, read_journals

_TRIES = 3  # of a process that crashes


def evaluate_step(work: EvaluateSettings) -> None:
    """What a step's job or process does. It may find that another has been quicker."""
    from pretrain.evaluation.evaluate import evaluate  # imports transformers
    from pretrain.evaluation.formatting import table

    pending = PendingEvaluation(work.run_dir, work.step)
    with locked_in_turn(pending.folder) as lock:
        if not (pending.is_due and pending.is_saved):
            print(f"Step {work.step:,} is no longer due.")
            return
        results = evaluate(work.model, work.out, work.evaluation, **work.options)
        print(*table(results), sep="\n")
        if all("missing" in row for row in results):
            raise UserError(f"no task can be run: {results[0]['missing']}")
        lock.check()
        pending.close()
    prune_if_idle(work.run_dir)


def step_job(plan: StepJobs, pending: PendingEvaluation, archive: Path) -> Job:
    out, arguments = plan.work.at(pending.step).out, ["stage", STEP_JOBS, f"--step={pending.step}"]
    stage = Stage(pending.label, arguments, out / RESULTS, False, pending.run_dir)
    stage = stage._replace(needs="a device", progress=out / "*.jsonl")
    job = slurm_job(stage, plan.site, 1, archive, plan.folders)
    # The training job that queues it works in a folder that only its own node has.
    options = [f"--chdir={plan.submitted_in}", *job.options]
    return dataclasses.replace(job, options=options, secrets=dict.fromkeys(plan.secrets))


def evaluate_pending(
    work: EvaluateSettings, variables: Mapping[str, str], but: int | None = None
) -> None:
    """Evaluate all that is due here, one step after another. No failure of theirs is raised."""
    for pending in ready_evaluations(work.run_dir):
        if pending.step != but and not close_if_job_failed(pending):
            run_step(work.at(pending.step), variables)
    prune_if_idle(work.run_dir)


def ready_evaluations(run_dir: Path) -> list[PendingEvaluation]:
    """Those that are due and saved. One whose checkpoint someone has removed fails here."""
    newest = max(map(step_of, checkpoint_paths(run_dir)), default=0)
    for pending in due_evaluations(run_dir):
        if pending.step < newest and not pending.is_saved and pending.is_due:
            fail(pending, "its checkpoint is gone")
    return [pending for pending in due_evaluations(run_dir) if pending.is_saved]


def run_step(work: EvaluateSettings, variables: Mapping[str, str]) -> None:
    """In a process, so that a crash or a lack of memory ends nothing else."""
    pending = PendingEvaluation(work.run_dir, work.step)
    log = pending.folder / "log"
    for _ in range(_TRIES):
        if not pending.is_due:
            return
        status = _call(work, log, variables)
        if status in (0, USER_ERROR):
            break
    if not pending.is_due:
        print(f"\nEvaluated step {work.step:,}: {work.out / RESULTS}", file=sys.stderr)
        missing = (row for row in read_rows(work.out / RESULTS) if "missing" in row)
        for line in dict.fromkeys(f"{row['task']} is missing: {row['missing']}" for row in missing):
            print(f"warning: {line}", file=sys.stderr)
    elif status:
        fail(pending, _cause(f"exit status {status}", log))


def close_if_job_failed(pending: PendingEvaluation) -> bool:
    files = pending.run_dir / FOLDER / pending.label
    for journal in read_journals(files, pending.job_id) if pending.job_id else ():
        if journal.failed and pending.is_due:
            fail(pending, _cause(journal.ending, journal.log))
            return True
    return False


def fail(pending: PendingEvaluation, cause: str) -> None:
    pending.close(cause)
    print(f"warning: step {pending.step:,} is not evaluated: {cause}", file=sys.stderr, flush=True)


def prune_if_idle(run_dir: Path) -> None:
    """A training job prunes at its next save, and may be reading an old step until then."""
    if lock_holder(run_dir) is None:
        stored = yaml.safe_load((run_dir / SETTINGS).read_bytes())["checkpoint"]
        prune(run_dir, CheckpointConfig(**stored), protected_steps(run_dir))


def _call(work: EvaluateSettings, log: Path, variables: Mapping[str, str]) -> int:
    line = [sys.executable, "-P", "-m", "pretrain", "stage", "/dev/stdin", f"--step={work.step}"]
    with (
        log.open("ab") as file,
        subprocess.Popen(
            line, stdin=subprocess.PIPE, stdout=file, stderr=file, env=os.environ | variables
        ) as process,
    ):
        assert process.stdin is not None
        with process.stdin:
            process.stdin.write(work.model_dump_json().encode())
        while process.poll() is None and not stop_requested():
            time.sleep(0.1)
        process.kill()
    if stop_requested():
        raise StoppedError
    return process.returncode


def _cause(ending: str, log: Path) -> str:
    refusals = [line for line in log_tail(log) if line.startswith("pretrain eval: ")]
    return f"{refusals[-1].rstrip('.') if refusals else ending}; see {log}"
