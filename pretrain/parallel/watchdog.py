"""End a job that hangs, and say where each rank stood."""

import contextlib
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from data_prep.atomic import atomic_path

_LEAST_STARTUP_SECONDS = 600.0  # seconds; starting up compiles kernels and reads a checkpoint
_GATHERING_SECONDS = 10.0


def startup_timeout(timeout: float) -> float:
    """Seconds allowed for starting up and for closing, given those allowed for a step."""
    return max(timeout, _LEAST_STARTUP_SECONDS)


class Watchdog:
    """Calls `on_hang(report)`, from a thread of its own, when the time allowed has run out.

    Ranks exchange their stacks through files in `folder`, since the network may be what hangs.
    """

    def __init__(self, folder: Path, rank: int, ranks: int, on_hang: Callable[[str], None]) -> None:
        self._folder, self._rank, self._ranks, self._on_hang = folder, rank, ranks, on_hang
        self._watched, self._closed = threading.get_ident(), threading.Event()
        self.on_poll: Callable[[], None] = lambda: None  # for news that comes through files
        self.allow(float("inf"))
        threading.Thread(target=self._watch, daemon=True).start()

    def allow(self, seconds: float) -> None:
        self._allowance = (time.monotonic(), seconds)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(0.5):
            self.on_poll()
            since, seconds = self._allowance
            if time.monotonic() - since > seconds:
                stacks = self._gather_stacks()
                self._on_hang(
                    f"no step ended within {seconds:g} s. If steps are that slow, raise "
                    f"parallel.timeout. The ranks stood here:\n{stacks}"
                )
                return

    def _gather_stacks(self) -> str:
        frame = sys._current_frames()[self._watched]
        stacks = {self._rank: "".join(traceback.format_stack(frame))}
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            with atomic_path(self._folder / f"{self._rank}.txt") as draft:
                draft.write_text(stacks[self._rank])
        deadline = time.monotonic() + _GATHERING_SECONDS
        while len(stacks) < self._ranks and time.monotonic() < deadline:
            time.sleep(0.2)
            for rank in set(range(self._ranks)) - stacks.keys():
                with contextlib.suppress(OSError):
                    stacks[rank] = (self._folder / f"{rank}.txt").read_text()
        alike = defaultdict(list)
        for rank in range(self._ranks):
            alike[stacks.get(rank, "  no answer: frozen, or its node is down\n")].append(str(rank))
        # The odd ones out come last, where a reader of the log looks first.
        groups = sorted(alike.items(), key=lambda group: -len(group[1]))
        return "".join(f"rank {', '.join(ranks)}:\n{stack}" for stack, ranks in groups).rstrip()
