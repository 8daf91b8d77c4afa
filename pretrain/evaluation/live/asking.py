"""Training's side: mark steps as due, and keep a process running that sees to them."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from pretrain.config import Config
from pretrain.errors import StoppedError
from pretrain.evaluation.request import Evaluation
from pretrain.processes import Child
from pretrain.runs.backlog import PendingEvaluation, due_evaluations, read_backlog
from pretrain.signals import stop_requested

from .follower import step_env, watch_backlog
from .step_jobs import ARCHIVE_VARIABLE
from .steps import evaluate_pending


def is_evaluated(config: Config, step: int) -> bool:
    every = config.evaluation.every
    return every is not None and (step % every == 0 or step == config.train.steps)


@contextlib.contextmanager
def evaluating(config: Config) -> Iterator[Callable[[int], None]]:
    """Yield a function with which rank 0 marks a step as due, before that step is saved.

    Leaving waits for nothing: what is unfinished stays due, with the samples that it has.
    """
    _drop_if_off(config)
    with contextlib.ExitStack() as stack:
        every = config.evaluation.every
        follower = stack.enter_context(Child(watch_backlog, config)) if every else None

        def ask(step: int) -> None:
            nonlocal follower
            try:
                PendingEvaluation(config.run_dir, step).open()
                if follower and follower.poll() is not None and not stop_requested():
                    stack.close()
                    follower = stack.enter_context(Child(watch_backlog, config))
            except OSError as error:
                print(f"warning: step {step:,} may not be evaluated: {error}.", file=sys.stderr)

        yield ask


def ask_again(config: Config, last_step: int) -> None:
    """Mark a finished run's last and failed steps as due, since the settings may be mended."""
    failed = [x.step for x in read_backlog(config.run_dir) if x.failure and x.is_saved]
    for pending in (PendingEvaluation(config.run_dir, step) for step in (*failed, last_step)):
        if is_evaluated(config, pending.step) and not pending.is_due:
            pending.open()


def finish_evaluations(config: Config) -> None:
    """Evaluate what training has left due. A submitted run leaves that to its `evaluate` job."""
    _drop_if_off(config)
    if ARCHIVE_VARIABLE in os.environ or not (due := due_evaluations(config.run_dir)):
        return
    print(f"Training is done. Still to evaluate: {_steps(due)}.", file=sys.stderr)
    try:
        evaluate_pending(Evaluation.of_run(config, 0), step_env(config))
    except StoppedError:
        print("Stopped. Run again to evaluate what is left.", file=sys.stderr)
        raise
    if due := due_evaluations(config.run_dir):
        print(f"warning: not evaluated: {_steps(due)}. Run again.", file=sys.stderr)


def _drop_if_off(config: Config) -> None:
    if not config.evaluation.every and (due := due_evaluations(config.run_dir)):
        print(f"evaluation.every is off, so this is not evaluated: {_steps(due)}.", file=sys.stderr)
        for pending in due:
            pending.close()


def _steps(due: list[PendingEvaluation]) -> str:
    return f"step{'s' * (len(due) > 1)} {', '.join(str(x.step) for x in due)}"
