"""Start the ranks of a job on this machine, or recognise that torchrun or srun already has."""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from pretrain.errors import StoppedError
from pretrain.processes import STOPPED, Child
from pretrain.signals import catching_stops, stop_requested

_GRACE_SECONDS = 8.0  # for the other ranks to close the run, once one has failed


def launched_ranks() -> int | None:
    """Under torchrun or srun, the number of ranks, with this rank's variables set. Else None."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        env.setdefault("LOCAL_RANK", "0")
        return int(env["WORLD_SIZE"])
    # A batch script has SLURM_PROCID too, but only srun's tasks have a step. A lone task starts its
    # own ranks, and so does a shell from `srun --pty`, whose fellow tasks will never join.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1 or "SLURM_PTY_PORT" in env:
        return None
    env.update(
        RANK=env["SLURM_PROCID"],
        LOCAL_RANK=env["SLURM_LOCALID"],
        WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"],
    )
    step = 100 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])  # steps may share a node
    env.setdefault("MASTER_PORT", str(20_000 + step % 9973))
    return int(env["WORLD_SIZE"])


def start_ranks(ranks: int, work: Callable[..., None], *arguments: object) -> None:
    """Call `work(rendezvous, *arguments)` as each rank. The first failure ends them all."""
    threads = str(max(1, len(os.sched_getaffinity(0)) // ranks))
    defaults = {"OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": "lo"}
    shared = defaults | dict(os.environ) | {"WORLD_SIZE": str(ranks)}
    with (
        tempfile.TemporaryDirectory(prefix="pretrain-") as folder,
        catching_stops(),
        contextlib.ExitStack() as stack,
    ):
        arguments = (Path(folder, "rendezvous").as_uri(), *arguments)
        places = (dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks))
        _supervise([stack.enter_context(Child(work, *arguments, env=shared | x)) for x in places])


def _supervise(ranks: list[Child]) -> None:
    passed_on = False
    while True:
        codes = [rank.poll() for rank in ranks]
        stopped = not STOPPED.isdisjoint(codes)  # then the others may fail for want of that rank
        if not stopped and (cause := _first_cause(ranks, codes)):
            ranks[0].wait(on_stop=None, seconds=_GRACE_SECONDS)
            raise cause
        if None not in codes:
            if stopped:
                raise StoppedError
            return
        if (stopped or stop_requested()) and not passed_on:
            passed_on = True
            for rank in ranks:
                rank.send_signal(signal.SIGUSR1)
        time.sleep(0.05)


def _first_cause(ranks: list[Child], codes: list[int | None]) -> Exception | None:
    """A rank that died without a word, or else the earliest failure. None until one has ended."""
    if not any(codes):
        return None
    failed = (number for number, rank in enumerate(ranks) if codes[number] or rank.failure)
    number = min(failed, key=lambda number: ranks[number].failed_at)
    return ranks[number].error(f"rank {number}")
