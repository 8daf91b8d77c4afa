"""Keep a run's destinations up to date while it trains, each from a process of its own.

In a thread, MLflow's import and uploads would take the GIL from the training loop, and a request
that hangs could not be ended.
"""

import contextlib
import dataclasses
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.processes import Child
from pretrain.runs.folder import RunRecord, Status, read_record, write_record

from .address import OFF, choose_address, default_address
from .choosing import training_destinations
from .destination import Destination
from .uploader import upload_until_finished

_SECONDS_BETWEEN_UPLOADS = 5.0
_EXIT_SECONDS = 4.0
# The most that a finished run waits for an uploader that is working. On a busy node it is slow.
_FINISHED_EXIT_SECONDS = 300.0


@dataclasses.dataclass
class Mirror:
    status: Status = "FINISHED"
    """How the run ends, unless by an exception."""


def tracking_uri(config: Config) -> str:
    """The MLflow URI of the run, without credentials."""
    address = choose_address(config.run_dir, config.tracking.uri)
    return address.shown if address else OFF


@contextlib.contextmanager
def mirroring(config: Config) -> Iterator[Mirror]:
    """Mirror the folder, which `open_run_folder` has opened, and record how the run ends."""
    run_dir, mirror = config.run_dir, Mirror()
    address, record = choose_address(run_dir, config.tracking.uri), read_record(run_dir)
    if address and address != default_address(run_dir):
        record.tracking_uri = address.shown
        write_record(run_dir, record)
    with contextlib.ExitStack() as stack:
        names = {stack.enter_context(_uploader(x)): x.name for x in training_destinations(config)}
        try:
            yield mirror
        except BaseException as error:
            if mirror.status == "FINISHED":
                mirror.status = "FAILED" if isinstance(error, Exception) else "KILLED"
            raise
        finally:
            if _record_end(run_dir, record, mirror.status):
                advice = (
                    f"A resume catches up, and so does: pretrain sync {shlex.quote(str(run_dir))}"
                )
                for child in _finish(list(names), mirror.status):
                    print(f"{names[child]} is behind. {advice}", file=sys.stderr)


def _uploader(destination: Destination) -> Child:
    call = (upload_until_finished, destination, _SECONDS_BETWEEN_UPLOADS)
    # Slurm may signal every process, and the uploader must outlast that.
    return Child(*call, env={"OMP_NUM_THREADS": "1"}, holds_stops=True)


def _record_end(run_dir: Path, record: RunRecord, status: Status) -> bool:
    """Write how the run ended to `run.json`, and return whether that could be done."""
    try:
        if read_record(run_dir) != record:  # the folder is another job's by now
            return False
        write_record(run_dir, record.model_copy(update={"status": status, "end_time": time.time()}))
    except (OSError, UserError):  # it must not hide why the run ended, such as a full disk
        return False
    return True


def _finish(uploaders: list[Child], status: Status) -> list[Child]:
    """Wait for the last uploads while any is using the CPU. Return those that did not succeed."""
    for uploader in uploaders:
        uploader.ask_to_finish()
    last_busy, used = time.monotonic(), dict.fromkeys(uploaders, 0.0)
    deadline = last_busy + (_FINISHED_EXIT_SECONDS if status == "FINISHED" else _EXIT_SECONDS)
    while (running := [x for x in uploaders if x.poll() is None]) and time.monotonic() < min(
        deadline, last_busy + _EXIT_SECONDS
    ):
        for uploader in running:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(uploader.pid)
                before, used[uploader] = used[uploader], sum(process.cpu_times()[:2])
                if used[uploader] > before or process.status() != psutil.STATUS_SLEEPING:
                    last_busy = time.monotonic()
        time.sleep(0.05)
    return [x for x in uploaders if x.poll() != 0]
