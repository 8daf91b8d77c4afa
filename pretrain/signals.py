"""Turn TERM, USR1 and Ctrl-C into a request to stop. It must not import torch, which is slow."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from pretrain.errors import RESUME_ME

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_received: list[int] = []
_starting = threading.Event()


def stop_requested() -> bool:
    return bool(_received)


@contextlib.contextmanager
def catching_stops() -> Iterator[None]:
    """Within the block, a stop signal only sets `stop_requested`. A second Ctrl-C interrupts."""
    outermost = signal.getsignal(signal.SIGUSR1) is not _note
    if not outermost or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.signal(number, _note) for number in STOP_SIGNALS}
    for number in STOP_SIGNALS:
        signal.siginterrupt(number, False)  # not every library retries an interrupted call
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()


@contextlib.contextmanager
def exiting_on_stop(tidy: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Within the block, which has nothing to save, a stop calls `tidy` and ends the process.

    A thread does that, since Python runs no handler while this one waits for other ranks.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    watcher = threading.Thread(target=_await_stop, args=(reader, tidy), daemon=True)
    with catching_stops():
        before = signal.set_wakeup_fd(writer)
        os.write(writer, bytes(_received))
        watcher.start()
        _starting.set()
        try:
            yield
        finally:
            _starting.clear()
            signal.set_wakeup_fd(before)
            os.write(writer, b"\0")
            watcher.join()
            os.close(reader)
            os.close(writer)


def exit_stopped(tidy: Callable[[], object]) -> NoReturn:
    """Call `tidy`, and exit as stopped with nothing lost. Any thread may call this."""
    try:
        tidy()
        if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
            os.write(2, b"Stopped while starting, with nothing lost.\n")
    finally:
        os._exit(RESUME_ME)


@contextlib.contextmanager
def blocking_stops() -> Iterator[None]:
    """A child started in this block has the stop signals held until its `catching_stops`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _await_stop(reader: int, tidy: Callable[[], object]) -> None:
    while number := os.read(reader, 1)[0]:
        if number in STOP_SIGNALS:
            exit_stopped(tidy)


def _note(number: int, _: object) -> None:
    if number == signal.SIGINT and not _starting.is_set():
        if number in _received:
            raise KeyboardInterrupt
        with contextlib.suppress(OSError, RuntimeError):  # it may interrupt another print
            print("\nSaving the work so far. Ctrl-C again stops at once.", file=sys.stderr)
    _received.append(number)
