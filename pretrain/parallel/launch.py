"""Start the ranks of a job on this machine, or recognise that torchrun or srun already has."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from data_prep.atomic import atomic_path
from pretrain.errors import RESUME_ME, USER_ERROR, RankError, StoppedError, UserError

from .failure import Failure
from .signals import STOP_SIGNALS, catching_stops, stop_requested

_GRACE_SECONDS = 8.0  # for the other ranks to close the run, once one has failed
# A stop kills a rank that is still importing, and has no handler yet.
_STOPPED = {RESUME_ME, *(-number for number in STOP_SIGNALS)}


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


def start_ranks(module: str, ranks: int, message: str) -> None:
    """Run `module`, which calls `serve_rank`, as each rank. The first failure ends them all."""
    processes: list[subprocess.Popen[str]] = []
    with tempfile.TemporaryDirectory(prefix="pretrain-") as folder, catching_stops():
        try:
            for rank in range(ranks):
                processes.append(_start(module, folder, rank, ranks))
            for process in processes:
                with contextlib.suppress(BrokenPipeError):  # `_supervise` finds out why
                    print(message, file=process.stdin, flush=True)
            _supervise(Path(folder), processes)
        finally:
            for process in processes:
                process.kill()
                with contextlib.suppress(BrokenPipeError):
                    process.communicate()
                process.wait()


def serve_rank(work: Callable[[str, str, Callable[[Failure], None]], object]) -> None:
    """Call `work(message, rendezvous, on_failure)`. The launcher reports that failure."""
    with catching_stops():
        folder, message = Path(sys.argv[1]), sys.stdin.readline()
        threading.Thread(target=_exit_with_launcher, daemon=True).start()

        def on_failure(failure: Failure) -> None:
            with atomic_path(folder / f"failure-{os.environ['RANK']}") as report:
                report.write_text(f"{failure.code} {failure.report}")

        try:
            work(message, (folder / "rendezvous").as_uri(), on_failure)
        except StoppedError:
            os._exit(RESUME_ME)
        os._exit(0)  # unloading torch would take a second


def _start(module: str, folder: str, rank: int, ranks: int) -> subprocess.Popen[str]:
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    defaults = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    return subprocess.Popen(
        # -P: a file in the working folder must not stand in for a library.
        [sys.executable, "-u", "-P", "-m", module, folder],
        env=defaults | dict(os.environ) | place,
        stdin=subprocess.PIPE,
        text=True,
        start_new_session=True,  # so that Ctrl-C reaches only the launcher
    )


def _supervise(folder: Path, processes: list[subprocess.Popen[str]]) -> None:
    passed_on = False
    while True:
        codes = [process.poll() for process in processes]
        stopped = not _STOPPED.isdisjoint(codes)  # then the others may fail for want of that rank
        if set(codes) - {None, 0} and not stopped:
            cause = _first_cause(folder, codes)
            with contextlib.suppress(subprocess.TimeoutExpired):
                processes[0].wait(_GRACE_SECONDS)
            raise cause
        if None not in codes:
            if stopped:
                raise StoppedError
            return
        if (stopped or stop_requested()) and not passed_on:
            passed_on = True
            for process in processes:
                process.send_signal(signal.SIGUSR1)
        time.sleep(0.05)


def _exit_with_launcher() -> None:
    os.read(0, 1)  # returns when the launcher dies, however it dies
    os._exit(1)


def _first_cause(folder: Path, codes: list[int | None]) -> Exception:
    reports = [folder / f"failure-{rank}" for rank in range(len(codes))]
    for rank, code in enumerate(codes):
        if code not in (None, 0) and not reports[rank].exists():
            hint = "; was the machine out of memory?" if code == -signal.SIGKILL else ""
            return RankError(f"rank {rank} died with status {code}{hint}")
    first = min(filter(Path.exists, reports), key=lambda report: report.stat().st_mtime_ns)
    status, _, text = first.read_text().partition(" ")
    return (UserError if int(status) == USER_ERROR else RankError)(text)
