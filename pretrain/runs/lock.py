"""Allow one job at a time in a run folder. It needs neither flock nor synchronised clocks.

Each job that takes the lock creates the next numbered file in `.lock`, which only one can do. The
highest number holds the lock, and shows that it lives by counting up in its file. Once written,
the highest file is never removed, so a number cannot be won twice. docs/checkpoints.md gives
the limits.

filelock's leases (4.7) would not do: they cannot tell a dead holder from a live one without taking
the lock, as `status` must, they name no Slurm job, and they refuse only after a whole lease.
"""

import contextlib
import errno
import itertools
import json
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrain.errors import StoppedError, UserError
from pretrain.signals import stop_requested

FORMAT_VERSION = 1
_FOLDER = ".lock"
_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 20.0  # after which a holder is taken for dead
_RELEASED = b"released"
_GONE = (errno.ENOENT, errno.ESTALE)


class Lock:
    """A held lock. Its file has two lines: who claimed it, then a count of beats or `released`."""

    def __init__(self, path: Path, claim: bytes) -> None:
        self._path, self._claim = path, claim

    def check(self) -> None:
        """Raise `UserError` if another job has taken over. It costs one small read."""
        if not (_read(self._path) or b"").startswith(self._claim):
            folder = self._path.parent
            number, content = _newest(folder)
            cause = f"{_describe(content)} took it over" if number else f"{folder} was removed"
            raise UserError(
                f"this job has lost its lock on {folder.parent}: {cause}. It stops without writing"
            )

    def _mark(self, state: bytes) -> None:
        # A failed write is just a missed heartbeat. `check` tells whether that lost us the lock.
        with contextlib.suppress(OSError), self._path.open("r+b", buffering=0) as file:
            if file.read(len(self._claim)) == self._claim:
                file.write(state.ljust(16))
                os.fsync(file.fileno())

    def _beat(self, stop: threading.Event) -> None:
        for count in itertools.count(1):
            if stop.wait(_BEAT_SECONDS):
                return
            self._mark(b"%d" % count)


@contextlib.contextmanager
def locked(run_dir: Path) -> Iterator[Lock]:
    """Make `run_dir` if need be, and hold its lock. Raises `UserError` if a live job has it."""
    lock, stop = _acquire(run_dir / _FOLDER), threading.Event()
    heart = threading.Thread(target=lock._beat, args=(stop,), daemon=True)
    heart.start()
    try:
        yield lock
    finally:
        stop.set()
        heart.join()
        lock._mark(_RELEASED)


@contextlib.contextmanager
def locked_in_turn(folder: Path) -> Iterator[Lock]:
    """As `locked`, but it waits for a live holder."""
    with contextlib.ExitStack() as stack:
        while True:
            with contextlib.suppress(UserError):  # each try takes a beat
                lock = stack.enter_context(locked(folder))
                break
            if stop_requested():
                raise StoppedError
        yield lock


def lock_holder(run_dir: Path) -> str | None:
    """Who holds the lock, for display. It writes nothing, and takes three seconds at most."""
    folder = run_dir / _FOLDER
    number, content = _newest(folder)
    if _is_free(content):
        return None
    with contextlib.suppress(OSError):
        if abs(time.time() - (folder / str(number)).stat().st_mtime) < _SILENT_SECONDS:
            return _describe(content)
    # An old timestamp means a dead job, or a node whose clock differs from ours.
    later = _watch(folder, (number, content), 3 * _BEAT_SECONDS)
    return None if later is None or _is_free(later[1]) else _describe(later[1])


def _acquire(folder: Path) -> Lock:
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        number, content = seen = _newest(folder)
        if not _is_free(content):
            later = _watch(folder, seen, 3 * _BEAT_SECONDS)
            if later is None:
                print(
                    f"{folder.parent} is locked by {_describe(content)}, which is silent. "
                    f"Taking over in {_SILENT_SECONDS:.0f} s unless it answers.",
                    file=sys.stderr,
                )
                later = _watch(folder, seen, _SILENT_SECONDS)
            if later is not None:
                if later[0] != number or _is_free(later[1]):
                    continue
                raise UserError(
                    f"{folder.parent} is in use by {_describe(later[1])}; "
                    "wait for that job, end it, or choose another folder"
                )
        if lock := _claim(folder, number + 1):
            return lock


def _claim(folder: Path, number: int) -> Lock | None:
    path = folder / str(number)
    claim = {
        "format_version": FORMAT_VERSION,
        "token": uuid.uuid4().hex,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "since": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        "pid_space": _pid_space(),
        "started": _started(os.getpid()),
    }
    line = json.dumps(claim).encode() + b"\n"
    try:
        file = path.open("xb")
    except FileExistsError:
        return None
    try:
        with file:
            file.write(line + b"0".ljust(16))
    except OSError as error:
        path.unlink(missing_ok=True)  # or the next job would wait for it to answer
        error.filename = str(path)  # a failed write names no file
        raise
    numbers = _numbers(folder)
    if max(numbers, default=0) != number:  # others claimed and passed this number meanwhile
        path.unlink(missing_ok=True)
        return None
    for older in numbers - {number}:
        (folder / str(older)).unlink(missing_ok=True)  # so its holder's `check` will fail
    return Lock(path, line)


def _watch(folder: Path, seen: tuple[int, bytes], seconds: float) -> tuple[int, bytes] | None:
    """The newest claim as soon as it changes or is free, or None if it stays silent."""
    # Counting sleeps leaves out any time for which we, or the file system, stood still.
    for _ in range(round(10 * seconds / _BEAT_SECONDS)):
        time.sleep(_BEAT_SECONDS / 10)
        now = _newest(folder)
        if now != seen or _is_free(now[1]):
            return now
    return None


def _numbers(folder: Path) -> set[int]:
    try:
        return {int(path.name) for path in folder.iterdir() if path.name.isdecimal()}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def _newest(folder: Path) -> tuple[int, bytes]:
    while number := max(_numbers(folder), default=0):
        if (content := _read(folder / str(number))) is not None:
            return number, content
        time.sleep(_BEAT_SECONDS / 100)
    return 0, _RELEASED


def _read(path: Path) -> bytes | None:
    """A file's bytes, or None if it is gone. Unlike `stat`, opening makes NFS ask the server."""
    try:
        return path.read_bytes()
    except OSError as error:
        if error.errno in _GONE:
            return None
        raise


def _parse(content: bytes) -> dict[str, Any]:
    """A claim's fields. Empty if it is not written yet, damaged or of another version."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        claim = json.loads(content.partition(b"\n")[0])
        if claim["format_version"] == FORMAT_VERSION:
            return {
                key: claim[key]
                for key in ("host", "pid", "slurm_job", "since", "pid_space", "started")
            }
    return {}


def _describe(content: bytes) -> str:
    if not (claim := _parse(content)):
        return "an unknown job"
    job = f"Slurm job {claim['slurm_job']}, " if claim["slurm_job"] else ""
    return f"pid {claim['pid']} on {claim['host']} ({job}since {claim['since']})"


def _is_free(content: bytes) -> bool:
    """Whether the claim is known to be over, with no need to wait."""
    if content.rstrip().endswith(_RELEASED):
        return True
    claim = _parse(content)
    local = claim.get("pid_space") == _pid_space()
    return local and _started(claim["pid"]) != claim["started"]


def _pid_space() -> str:
    """A text that is equal only for processes that can see each other's pids."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    # /proc may hide other users' processes.
    return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"


def _started(pid: int) -> str | None:
    """When a process started, which tells it from a later one with its pid. None if it is dead."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in b"ZX" else fields[18].decode()
