"""Run a function in a child process. Every Python child that `pretrain` starts is a `Child`.

A child has a session of its own, so Ctrl-C reaches only the parent, which decides what to pass on.
The call travels through a socket, since anyone can read a command line. When the parent dies,
however it dies, that socket closes and the child signals itself.
"""

import atexit
import codecs
import contextlib
import functools
import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, Self

from data_prep.errors import NO_ROOM, DataError, TransientError, failed_write
from pretrain.errors import RESUME_ME, USER_ERROR, Failure, RankError, StoppedError, UserError
from pretrain.signals import STOP_SIGNALS, blocking_stops, stop_requested
from slurm_helpers.errors import SlurmError

# A stop kills a child that is still importing, and has no handler yet.
STOPPED = {RESUME_ME, *(-number for number in STOP_SIGNALS)}
asked_to_finish = threading.Event()  # in a child, set by its parent's `Child.ask_to_finish`
_POLL_SECONDS = 0.05


class Child:
    """Calls `function(*arguments)` in a new interpreter. Leaving its `with` block kills it.

    Args:
        env: variables to add to this process's.
        output: a file for what it prints, or a function that `poll` gives that text to.
            Default: it prints where this process does.
        when_orphaned: the signal that it gets if this process dies.
        holds_stops: TERM, USR1 and Ctrl-C do not reach it, unless it catches them.
    """

    def __init__(
        self,
        function: Callable[..., int | None],
        *arguments: object,
        env: Mapping[str, str] | None = None,
        output: IO[bytes] | Callable[[str], object] | None = None,
        when_orphaned: signal.Signals = signal.SIGKILL,
        holds_stops: bool = False,
    ) -> None:
        self.name = f"{function.__module__}.{function.__qualname__}"
        self.failure: Failure | None = None
        self.failed_at = 0  # by the machine's monotonic clock, which its processes share
        self._relay = _Relay(output) if callable(output) else None
        file: Any = self._relay.file if self._relay else output
        call = pickle.dumps((function, arguments))
        self._link, theirs = Pipe()
        with theirs, blocking_stops() if holds_stops else contextlib.nullcontext():
            self._process = subprocess.Popen(
                # -P: a file in the working folder must not stand in for a library.
                [sys.executable, "-uPc", f"import {__name__} as p; p.serve()", self.name],
                env=os.environ | dict(env or {}),
                stdin=theirs.fileno(),
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.pid, self.send_signal = self._process.pid, self._process.send_signal
        self._send((when_orphaned, call))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._link.close()
        if self._relay:
            self._relay.file.close()

    def ask_to_finish(self) -> None:
        self._send(None)

    def poll(self) -> int | None:
        """Its exit status, or None while it runs. This also takes in its output and its failure."""
        status = self._process.poll()
        if self._relay:
            self._relay.pass_on()
        with contextlib.suppress(EOFError, OSError):
            if not self.failure and self._link.poll():
                self.failed_at, self.failure = self._link.recv()
        return status

    def wait(self, on_stop: signal.Signals | None = signal.SIGTERM, seconds: float = 1e12) -> None:
        """Wait for its end. If this process is asked to stop meanwhile, send it `on_stop`."""
        deadline = time.monotonic() + seconds
        while self.poll() is None and time.monotonic() < deadline:
            if on_stop and stop_requested():
                self.send_signal(on_stop)
                on_stop = None
            time.sleep(_POLL_SECONDS)

    def error(self, label: str) -> Exception | None:
        """What to raise if it has failed or been stopped. `label` names it in the message."""
        status = self.poll()
        if self.failure:
            kind = UserError if self.failure.code == USER_ERROR else RankError
            return kind(self.failure.report)
        if not status:
            return None
        if status in STOPPED:
            return StoppedError(f"a signal stopped {label}; run it again to go on")
        hint = "; was the machine out of memory?" * (status == -signal.SIGKILL)
        return RankError(f"{label} died with status {status}{hint}")

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `poll` finds out why
            self._link.send(message)


class _Relay:
    """A child's output. It goes to a file and not a pipe, so an orphan can still print and save."""

    def __init__(self, show: Callable[[str], object]) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115  # its `Child` closes it
        self._show, self._offset = show, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def pass_on(self) -> None:
        while new := os.pread(self.file.fileno(), 1 << 16, self._offset):
            self._offset += len(new)
            self._show(self._decoder.decode(new))


def wait_for_all(children: Sequence[Child], label: str) -> None:
    """Wait for children that share one piece of work. A stop or a failure ends them all."""
    first = None  # only that counts: stopping the others may make them fail too
    while True:
        is_over = None not in [child.poll() for child in children]
        first = first or next(filter(None, (child.error(label) for child in children)), None)
        if is_over:
            break
        for child in children if first or stop_requested() else ():
            child.send_signal(signal.SIGTERM)
        time.sleep(_POLL_SECONDS)
    if stop_requested():
        raise StoppedError
    if first:
        raise first


def exit_status(
    work: Callable[[], int | None], on_failure: Callable[[Failure], object], out: object = None
) -> int:
    """Do a process's work, and turn the errors that need no traceback into a `Failure`.

    `out` is where it writes, for a full disk's error that names no file.
    """
    # Full garbage collections walk all of torch and transformers, which slows start and exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    # A notebook names its own, which we may not have. We draw only into files.
    os.environ.pop("MPLBACKEND", None)
    # torch then puts large tensors in huge pages, which take fewer faults to fill.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():  # or torch would warn
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        return work() or 0
    except (UserError, DataError, SlurmError, RankError) as error:
        code, report = (
            1 if isinstance(error, RankError | TransientError) else USER_ERROR,
            str(error),
        )
    except StoppedError:
        return RESUME_ME
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `pretrain inspect --documents | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if error.errno in NO_ROOM:
            target = error.filename or out or "its output"
            code, report = USER_ERROR, failed_write(error, f"write {target}", "write elsewhere")
        elif error.filename:
            code, report = USER_ERROR, f"{error.filename}: {error.strerror}"
        else:
            raise
    from pretrain.config.redaction import redacted  # imports pydantic

    on_failure(Failure(code, redacted(report)))  # it may quote a setting, and logs get shared
    return code


def tell_parent(failure: Failure) -> None:
    """In a child: hand its failure to the parent, which decides whether to show it."""
    with contextlib.suppress(ConnectionError):
        _parent().send((time.monotonic_ns(), failure))


def serve() -> None:
    """The main function of a `Child`'s process."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the parent may be ignoring it
    try:
        when_orphaned, call = _parent().recv()
    except EOFError:
        sys.exit(1)
    threading.Thread(target=_listen, args=(when_orphaned,), daemon=True).start()

    def work() -> int | None:
        function, arguments = pickle.loads(call)  # this imports the function's module
        return function(*arguments)

    sys.exit(exit_status(work, tell_parent))


@functools.cache
def _parent() -> Connection:
    """The socket, moved off standard input, which a user's own code might read."""
    link = Connection(os.dup(0))
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    return link


def _listen(when_orphaned: signal.Signals) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _parent().recv()
            asked_to_finish.set()
    os.kill(os.getpid(), when_orphaned)
