"""Run the stages of several configs on this machine."""

import contextlib
import signal
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch

from pretrain.checkpoint.paths import checkpoint_path, checkpoint_paths
from pretrain.config import Config
from pretrain.errors import StoppedError, UserError
from pretrain.parallel.devices import share_of_machine
from pretrain.processes import Child
from pretrain.signals import catching_stops, stop_requested

from .parent import expecting_parents
from .stages import Machines, Scans, Stage, check_shared_data, plan_stages
from .sweep import by_run


def run_here(configs: Sequence[Config], at_once: int = 1) -> list[Path]:
    """Check all, then run what is unfinished. Return the runs that failed; the others go on."""
    gpus, most_ranks = torch.cuda.device_count(), max(x.parallel.ranks for x in configs)
    if 0 < gpus < at_once * most_ranks:
        raise UserError(f"{at_once} runs of {most_ranks} ranks need more than the {gpus} GPUs here")
    machines, scans = Machines(have_gpus=gpus > 0), Scans()
    with expecting_parents(configs):
        plans = [
            (x, plan_stages(x, machines, others=rest, scans=scans)) for x, *rest in by_run(configs)
        ]
    check_shared_data(stages for _, stages in plans)
    runner = _Runner(at_once, most_ranks if gpus else 0)
    with catching_stops(), ThreadPoolExecutor(at_once) as pool, contextlib.closing(runner):
        futures: dict[Path | None, Future[bool]] = {}
        for config, stages in plans:  # a run comes after the one that it starts from
            # The caller writes one report of them all.
            left = [x for x in stages if not (x.done or x.job.command == "report")]
            parent = futures.get(config.init_from)
            futures[config.run_dir] = pool.submit(runner.run, config, left, parent)
        while wait(futures.values(), 0.1).not_done:  # briefly, so that signal handlers run
            pass
        if stop_requested():
            raise StoppedError
    return [x.run_dir for x, _ in plans if not futures[x.run_dir].result()]


class _Runner:
    """Gives each run a share of the machine, and each of its stages a process."""

    def __init__(self, slots: int, gpus_a_slot: int) -> None:
        self._shares = [share_of_machine(slot, slots, gpus_a_slot) for slot in range(slots)]
        self._preparing, self._running = threading.Lock(), set[Child]()
        self._is_closed = False

    def close(self) -> None:
        """Kill the stages that still run, as after a second Ctrl-C."""
        self._is_closed = True
        for child in self._running.copy():
            child.send_signal(signal.SIGKILL)

    def run(self, config: Config, stages: list[Stage], parent: Future[bool] | None) -> bool:
        if parent and config.init_from and not parent.result() and not stop_requested():
            start = checkpoint_path(config.init_from, config.init.step or 0)
            if not (start.exists() or checkpoint_paths(config.run_dir)):
                _say(config.run_dir, f"not started, as {config.init_from.name} failed")
                return False
        share = self._shares.pop()
        try:
            with self._preparing:  # the runs may share their data
                raw = [x for x in stages if x.owner != config.run_dir and not x.output.exists()]
                if not all(self._run_stage(x, share) for x in raw):
                    return False
            if not (own := [x for x in stages if x.owner == config.run_dir]):
                _say(config.run_dir, "finished already")
            failed = set[str]()  # one evaluation's failure does not stop the run's others
            for stage in own:
                if failed & set(stage.after) or not self._run_stage(stage, share):
                    failed.add(stage.label)
            return not failed
        finally:
            self._shares.append(share)

    def _run_stage(self, stage: Stage, env: dict[str, str]) -> bool:
        """Run it in a child, with its owner's name before each line. Return whether it worked."""
        if stop_requested() or self._is_closed:
            return False

        def show(text: str) -> None:
            for line in filter(None, map(str.rstrip, text.splitlines())):
                print(f"{stage.owner.name}:   {line}\n", end="", file=sys.stderr, flush=True)

        _say(stage.owner, stage.label)
        with Child(stage.job.run, env=env, output=show, when_orphaned=signal.SIGTERM) as child:
            self._running.add(child)
            child.wait()
            self._running.remove(child)
            error = child.error("its process")
        if error and not (isinstance(error, StoppedError) or self._is_closed):
            show(f"pretrain {stage.job.command}: {error}")
        return error is None


def _say(owner: Path, text: str) -> None:
    """Print a line in one write, so that another thread's cannot run into it."""
    print(f"{owner.name}: {text}\n", end="", flush=True)
