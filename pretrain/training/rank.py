"""One rank's process, from its start to its exit."""

import contextlib
import os
import shutil
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from pretrain.config import Config
from pretrain.config.steering import NO_STEERING, Steering
from pretrain.errors import RESUME_ME, Failure, StoppedError, UserError
from pretrain.parallel.devices import available_bytes
from pretrain.parallel.failure import explain
from pretrain.parallel.imports import importing_frameworks
from pretrain.parallel.watchdog import Watchdog, startup_timeout
from pretrain.parallel.world import Channel, SharedError, check_devices, connect
from pretrain.processes import tell_parent
from pretrain.runs.folder import FAILURE, STACKS, check_run_folder, record_failure
from pretrain.runs.lock import Lock, locked
from pretrain.runs.rewinding import go_back
from pretrain.signals import catching_stops, exit_stopped, exiting_on_stop

from .fitting import check_fit
from .preflight import RunSpec, preflight

if TYPE_CHECKING:
    from .trainer import Trainer

_STOPPED = "stopped"  # among the stacks, which each job clears: a rank has left the start-up


def run_rank(
    config: Config,
    rendezvous: str = "env://",
    on_failure: Callable[[Failure], None] | None = None,
    steering: Steering = NO_STEERING,
) -> "Trainer":
    """Train as one rank, and return its trainer.

    A signal raises `StoppedError`. A failure, or a signal in start-up, ends the process.
    `on_failure` is given the failure first. Without it, only the first rank to fail prints its
    error, since the others' errors follow from that one.
    """
    rank = _Rank(config, on_failure)
    try:
        with catching_stops():
            trainer = rank.train(rendezvous, steering)
    except Exception as error:
        rank.fail(error)
    finally:
        rank.close()
    if trainer.step < trainer.spec.last_step:
        raise StoppedError
    return trainer


class _Rank:
    def __init__(self, config: Config, on_failure: Callable[[Failure], None] | None) -> None:
        self.config, self.on_failure, self.number = config, on_failure, int(os.environ["RANK"])
        self.held, self.owns_folder = contextlib.ExitStack(), False
        self.releasing = threading.Lock()
        self.lock: Lock | None = None  # only rank 0 holds it
        stacks, ranks = config.run_dir / STACKS, config.parallel.ranks
        self.watchdog = Watchdog(stacks, self.number, ranks, self._end_hang)

    def train(self, rendezvous: str, steering: Steering) -> "Trainer":
        with exiting_on_stop(self._leave):
            trainer = self._start(rendezvous, steering)
        self.channel.gather(None)  # from here on, no rank leaves without the others
        self.watchdog.on_poll = lambda: None

        from .loop import run_loop

        run_loop(trainer, self._check_lock, self.watchdog.allow)
        with self.channel.sharing_errors():  # wait for all: srun may kill the rest once one exits
            self.held.close()
        return trainer

    def _start(self, rendezvous: str, steering: Steering) -> "Trainer":
        parallel = self.config.parallel
        self.watchdog.allow(startup_timeout(parallel.timeout))
        device = connect(parallel, rendezvous, self.config.run_dir)
        self.channel = Channel(parallel)
        with self.channel.sharing_errors():
            if self.number == 0:
                self._take_folder()
        self.owns_folder, self.watchdog.on_poll = True, self._exit_if_rank_left
        check_devices(self.channel, device)
        # Read before the model takes any. All ranks must choose one micro-batch.
        gpus = self.channel.gather(available_bytes(device)) if device.type == "cuda" else []
        self.gpu_bytes = min(gpus, default=None)
        spec = self._agreed_spec(steering)
        with self.channel.sharing_errors():
            here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            check_fit(spec.config, spec.architecture.vocab_size, here)
        with importing_frameworks():
            from pretrain.parallel.groups import form_groups

            from . import loop  # noqa: F401  # it too imports the frameworks
            from .state import restore
            from .trainer import Trainer

        form_groups(parallel, device)
        trainer = Trainer(spec, device)
        restore(trainer, self.channel)
        self._check_lock()
        with self.channel.sharing_errors():
            if self.number == 0:
                go_back(spec.config, trainer.step, spec.metadata.phases, spec.rewinds)
        if spec.resume and trainer.step != spec.resume.step:  # that one proved to be damaged
            trainer.set_spec(self._agreed_spec(steering))
        return trainer

    def fail(self, error: Exception) -> NoReturn:
        self._exit_if_rank_left()  # losing that rank is no failure
        failure = explain(error, self.number)
        shared = isinstance(error, SharedError) and not self.owns_folder
        if self.on_failure or self.number == 0 or not shared:
            self._report(failure)
        if shared:
            self.channel.gather(None)  # wait until rank 0 has printed the error
        self.close()
        os._exit(failure.code)  # an orderly exit would wait for the other ranks

    def close(self) -> None:
        self.watchdog.close()
        self.held.close()

    def _leave(self) -> None:
        """Leave a start-up. Tell the other ranks, which may have no signal and would wait."""
        if self.owns_folder and self.config.parallel.ranks > 1:
            with contextlib.suppress(OSError):
                (self.config.run_dir / STACKS).mkdir(exist_ok=True)
                (self.config.run_dir / STACKS / _STOPPED).touch()
        self._release()

    def _exit_if_rank_left(self) -> None:
        if self.owns_folder and os.path.lexists(self.config.run_dir / STACKS / _STOPPED):
            exit_stopped(self._release)

    def _release(self) -> None:
        with self.releasing:  # a second thread must not exit while the first is at it
            self.held.close()

    def _agreed_spec(self, steering: Steering) -> RunSpec:
        """Run `preflight` with rank 0's step of `init_from`, since that run may be saving more."""
        config = self.config
        with self.channel.sharing_errors():
            spec = preflight(config, steering=steering)
        step = self.channel.gather(spec.parent and spec.parent.step)[0]
        with self.channel.sharing_errors():
            if spec.parent and spec.parent.step != step:
                init = config.init.model_copy(update={"step": step})
                spec = preflight(config.model_copy(update={"init": init}), steering=steering)
        if len(set(self.channel.gather(spec.resume is None))) > 1:
            raise SharedError(
                f"not all ranks see the checkpoints in {config.run_dir}; it must be shared"
            )
        return spec if self.gpu_bytes is None else spec.filling_gpu(self.gpu_bytes)

    def _take_folder(self) -> None:
        run_dir = self.config.run_dir
        check_run_folder(run_dir)
        self.lock = self.held.enter_context(locked(run_dir))
        (run_dir / FAILURE).unlink(missing_ok=True)
        shutil.rmtree(run_dir / STACKS, ignore_errors=True)

    def _check_lock(self) -> None:
        try:
            if self.lock:
                self.lock.check()
        except UserError:
            self.owns_folder = False
            raise

    def _report(self, failure: Failure) -> None:
        first = record_failure(self.config.run_dir, failure) if self.owns_folder else True
        if self.on_failure:
            self.on_failure(failure)
        elif first:
            print(f"pretrain train: {failure.report}", file=sys.stderr, flush=True)

    def _end_hang(self, report: str) -> None:
        self._report(Failure(1, report))
        os._exit(1)


def serve_rank(rendezvous: str, config: Config, steering: Steering) -> NoReturn:
    """Run as a child of `start_ranks`, which reports any failure."""
    try:
        run_rank(config, rendezvous, tell_parent, steering)
    except StoppedError:
        os._exit(RESUME_ME)
    os._exit(0)  # unloading torch would take a second
