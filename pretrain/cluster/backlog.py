"""Work off a run's due steps: each as a Slurm job, or in a process of its own."""

import dataclasses
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import yaml

from pretrain.checkpoint.finding import checkpoint_paths, step_of
from pretrain.checkpoint.saving import prune
from pretrain.config.run import CheckpointConfig
from pretrain.errors import USER_ERROR, StoppedError, UserError
from pretrain.evaluation.store import RESULTS
from pretrain.parallel.signals import stop_requested
from pretrain.runs.backlog import Request, due_requests
from pretrain.runs.folder import SETTINGS
from pretrain.runs.lock import lock_holder, locked_in_turn
from pretrain.runs.pins import protected_steps
from pretrain.runs.rows import read_rows
from slurm_helpers.job import Job
from slurm_helpers.journal import log_tail, read_journals

from .jobs import slurm_job
from .record import FOLDER
from .stage_settings import STEP_JOBS, EvaluateSettings, StepJobs
from .stages import Stage

_TRIES = 3  # of a process that crashes


def evaluate_step(work: EvaluateSettings) -> None:
    """What a step's job or process does. It may find that another has been quicker."""
    from pretrain.evaluation.evaluate import evaluate  # imports transformers
    from pretrain.evaluation.formatting import table

    request = Request(work.run_dir, work.step)
    with locked_in_turn(request.folder) as lock:
        if not (request.is_due and request.is_saved):
            print(f"Step {work.step:,} is no longer due.")
            return
        results = evaluate(work.model, work.out, work.evaluation, **work.options)
        print(*table(results), sep="\n")
        if all("missing" in row for row in results):
            raise UserError(f"no task can be run: {results[0]['missing']}")
        lock.check()
        request.close()
    prune_if_idle(work.run_dir)


def step_job(plan: StepJobs, request: Request, archive: Path) -> Job:
    out, arguments = plan.work.at(request.step).out, ["stage", STEP_JOBS, f"--step={request.step}"]
    stage = Stage(request.label, arguments, out / RESULTS, False, request.run_dir)
    stage = stage._replace(needs="a device", progress=out / "*.jsonl")
    job = slurm_job(stage, plan.site, 1, archive, plan.folders)
    # The training job that queues it works in a folder that only its own node has.
    options = [f"--chdir={plan.submitted_in}", *job.options]
    return dataclasses.replace(job, options=options, secrets=dict.fromkeys(plan.secrets))


def work_off(work: EvaluateSettings, variables: Mapping[str, str], but: int | None = None) -> None:
    """Evaluate all that is due here, one step after another. No failure of theirs is raised."""
    for request in ready_requests(work.run_dir):
        if request.step != but and not close_if_job_failed(request):
            run_step(work.at(request.step), variables)
    prune_if_idle(work.run_dir)


def ready_requests(run_dir: Path) -> list[Request]:
    """Those that are due and saved. One whose checkpoint someone has removed fails here."""
    newest = max(map(step_of, checkpoint_paths(run_dir)), default=0)
    for request in due_requests(run_dir):
        if request.step < newest and not request.is_saved and request.is_due:
            fail(request, "its checkpoint is gone")
    return [request for request in due_requests(run_dir) if request.is_saved]


def run_step(work: EvaluateSettings, variables: Mapping[str, str]) -> None:
    """In a process, so that a crash or a lack of memory ends nothing else."""
    request = Request(work.run_dir, work.step)
    log = request.folder / "log"
    for _ in range(_TRIES):
        if not request.is_due:
            return
        status = _call(work, log, variables)
        if status in (0, USER_ERROR):
            break
    if not request.is_due:
        print(f"\nEvaluated step {work.step:,}: {work.out / RESULTS}", file=sys.stderr)
        missing = (row for row in read_rows(work.out / RESULTS) if "missing" in row)
        for line in dict.fromkeys(f"{row['task']} is missing: {row['missing']}" for row in missing):
            print(f"warning: {line}", file=sys.stderr)
    elif status:
        fail(request, _cause(f"exit status {status}", log))


def close_if_job_failed(request: Request) -> bool:
    files = request.run_dir / FOLDER / request.label
    for journal in read_journals(files, request.job_id) if request.job_id else ():
        if journal.failed and request.is_due:
            fail(request, _cause(journal.ending, journal.log))
            return True
    return False


def fail(request: Request, cause: str) -> None:
    request.close(cause)
    print(f"warning: step {request.step:,} is not evaluated: {cause}", file=sys.stderr, flush=True)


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
