"""Evaluate the steps that are due, each in a process of its own."""

import signal
import sys
from collections.abc import Mapping
from pathlib import Path

import yaml

from pretrain.checkpoint.paths import checkpoint_paths, step_of
from pretrain.checkpoint.saving import prune
from pretrain.config.run import CheckpointConfig
from pretrain.errors import StoppedError, UserError
from pretrain.evaluation.formatting import table
from pretrain.evaluation.request import Evaluation
from pretrain.evaluation.store import RESULTS
from pretrain.notices import plain_warnings
from pretrain.processes import Child
from pretrain.runs.backlog import PendingEvaluation, due_evaluations
from pretrain.runs.folder import JOB_FILES, SETTINGS
from pretrain.runs.lock import lock_holder, locked_in_turn
from pretrain.runs.pins import protected_steps
from pretrain.runs.rows import read_rows
from pretrain.signals import catching_stops, stop_requested
from slurm_helpers.journal import log_tail, read_journals

_TRIES = 3  # of a process that crashes


def pending_of(work: Evaluation) -> PendingEvaluation:
    """The backlog's entry for an evaluation from `Evaluation.of_run`."""
    assert work.step is not None
    return PendingEvaluation(Path(work.model), work.step)


def evaluate_step(work: Evaluation) -> None:
    """Score a due step in this process, unless another has been quicker, and let go of it."""
    pending = pending_of(work)
    with catching_stops(), plain_warnings(), locked_in_turn(pending.folder) as lock:
        if not (pending.is_due and pending.is_saved):
            print(f"Step {pending.step:,} is no longer due.")
            return
        results = work.compute()
        print(*table(results), sep="\n")
        if all("missing" in row for row in results):
            raise UserError(f"no task can be run: {results[0]['missing']}")
        lock.check()
        pending.close()
    _prune_if_idle(pending.run_dir)


def evaluate_pending(
    work: Evaluation, env: Mapping[str, str], skip_step: int | None = None
) -> None:
    """Evaluate all that is due here, one step after another. No failure of theirs is raised."""
    for pending in ready_evaluations(run_dir := Path(work.model)):
        if pending.step != skip_step and not close_if_job_failed(pending):
            evaluate_in_child(work.at(pending.step), env)
    _prune_if_idle(run_dir)


def ready_evaluations(run_dir: Path) -> list[PendingEvaluation]:
    """The steps that are due and saved. One whose checkpoint someone has removed fails here."""
    newest = max(map(step_of, checkpoint_paths(run_dir)), default=0)
    for pending in due_evaluations(run_dir):
        if pending.step < newest and not pending.is_saved and pending.is_due:
            give_up(pending, "its checkpoint is gone")
    return [pending for pending in due_evaluations(run_dir) if pending.is_saved]


def evaluate_in_child(work: Evaluation, env: Mapping[str, str]) -> None:
    """Evaluate a step in a child, so that a crash or a lack of memory ends nothing else."""
    pending, error = pending_of(work), None
    log = pending.folder / "log"
    for _ in range(_TRIES):
        if not pending.is_due:
            return
        with log.open("ab") as file, Child(evaluate_step, work, env=env, output=file) as child:
            child.wait(on_stop=signal.SIGKILL)
            error = child.error("its process")
        if stop_requested():
            raise StoppedError
        if not error or isinstance(error, UserError):
            break
    if not pending.is_due:
        print(f"\nEvaluated step {pending.step:,}: {work.out / RESULTS}", file=sys.stderr)
        missing = (row for row in read_rows(work.out / RESULTS) if "missing" in row)
        for line in dict.fromkeys(f"{row['task']} is missing: {row['missing']}" for row in missing):
            print(f"warning: {line}", file=sys.stderr)
    elif error:
        give_up(pending, f"{str(error).rstrip('.')}; see {log}")


def close_if_job_failed(pending: PendingEvaluation) -> bool:
    """Give up on a step whose Slurm job has failed, and return whether it had."""
    files = pending.run_dir / JOB_FILES / pending.label
    for journal in read_journals(files, pending.job_id) if pending.job_id else ():
        if journal.failed and pending.is_due:
            refusals = [x for x in log_tail(journal.log) if x.startswith("pretrain eval: ")]
            cause = refusals[-1].rstrip(".") if refusals else journal.ending
            give_up(pending, f"{cause}; see {journal.log}")
            return True
    return False


def give_up(pending: PendingEvaluation, cause: str) -> None:
    pending.close(cause)
    print(f"warning: step {pending.step:,} is not evaluated: {cause}", file=sys.stderr, flush=True)


def _prune_if_idle(run_dir: Path) -> None:
    """Remove old checkpoints, unless a training job may be reading one. That prunes as it saves."""
    if lock_holder(run_dir) is None:
        stored = yaml.safe_load((run_dir / SETTINGS).read_bytes())["checkpoint"]
        prune(run_dir, CheckpointConfig(**stored), protected_steps(run_dir))
