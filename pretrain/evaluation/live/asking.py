"""Training's side of `evaluation.every`: it asks for steps, and another process sees to them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from pretrain.config import Config
from pretrain.errors import StoppedError
from pretrain.runs.backlog import ARCHIVE_VARIABLE, PendingEvaluation, due_evaluations, read_backlog
from pretrain.signals import stop_requested
from pretrain.tracking.address import OFF, choose_address

_FOLLOWER = "pretrain.evaluation.live.follower"


def is_evaluated(config: Config, step: int) -> bool:
    every = config.evaluation.every
    return every is not None and (step % every == 0 or step == config.train.steps)


@contextlib.contextmanager
def evaluating(config: Config) -> Iterator[Callable[[int], None]]:
    """For rank 0. Yield a function that asks for a step, before that step is saved.

    Leaving waits for nothing: what is unfinished stays due, with the samples that it has.
    """
    _drop_if_off(config)
    follower = _start(config, finish=False) if config.evaluation.every else None

    def ask(step: int) -> None:
        nonlocal follower
        try:
            PendingEvaluation(config.run_dir, step).open()
            if follower and follower.poll() is not None and not stop_requested():
                _end(follower)
                follower = _start(config, finish=False)
        except OSError as error:
            print(f"warning: step {step:,} may not be evaluated: {error}.", file=sys.stderr)

    try:
        yield ask
    finally:
        if follower:
            _end(follower)


def ask_again(config: Config, last_step: int) -> None:
    """Of a finished run, whose user may have mended or changed the evaluation's settings."""
    failed = [x.step for x in read_backlog(config.run_dir) if x.failure and x.is_saved]
    for pending in (PendingEvaluation(config.run_dir, step) for step in (*failed, last_step)):
        if is_evaluated(config, pending.step) and not pending.is_due:
            pending.open()


def finish_evaluations(config: Config) -> None:
    """Once training has ended. A submitted run leaves this to its `evaluate` job."""
    _drop_if_off(config)
    if ARCHIVE_VARIABLE in os.environ or not (due := due_evaluations(config.run_dir)):
        return
    print(f"Training is done. Still to evaluate: {_steps(due)}.", file=sys.stderr)
    follower = _start(config, finish=True)
    try:
        while follower.poll() is None:
            if stop_requested():
                print("Stopped. Run again to evaluate what is left.", file=sys.stderr)
                raise StoppedError
            time.sleep(0.1)
    finally:
        _end(follower)
    if due := due_evaluations(config.run_dir):
        print(f"warning: not evaluated: {_steps(due)}. Run again.", file=sys.stderr)


def _drop_if_off(config: Config) -> None:
    if not config.evaluation.every and (due := due_evaluations(config.run_dir)):
        print(f"evaluation.every is off, so this is not evaluated: {_steps(due)}.", file=sys.stderr)
        for pending in due:
            pending.close()


def _steps(due: list[PendingEvaluation]) -> str:
    return f"step{'s' * (len(due) > 1)} {', '.join(str(x.step) for x in due)}"


def _start(config: Config, finish: bool) -> subprocess.Popen[bytes]:
    address = choose_address(config.run_dir, config.tracking.uri)
    store = address.environment if address else {}
    follower = subprocess.Popen(
        [sys.executable, "-P", "-m", _FOLLOWER],
        env=os.environ | store | {"MLFLOW_TRACKING_URI": address.uri if address else OFF},
        stdin=subprocess.PIPE,  # a URL may have a secret, and anyone can read a command line
        bufsize=0,
        process_group=0,
    )
    assert follower.stdin is not None
    with contextlib.suppress(BrokenPipeError):
        follower.stdin.write(json.dumps([config.model_dump(mode="json"), finish]).encode() + b"\n")
    return follower


def _end(follower: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(follower.pid, signal.SIGKILL)  # its evaluation too
    follower.communicate()
