"""Run the stages of several configs on this machine."""

import io
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch

from pretrain.checkpoint.paths import checkpoint_path, checkpoint_paths
from pretrain.config import Config
from pretrain.errors import StoppedError, UserError
from pretrain.parallel.devices import share_of_machine
from pretrain.signals import catching_stops, stop_requested
from pretrain.slurm.freezing import freeze_config
from pretrain.slurm.site import SiteProfile

from .parent import expecting_parents
from .stages import Stage, check_shared_data, plan_stages, stage_files
from .sweep import by_run


def run_here(configs: Sequence[Config], at_once: int = 1) -> list[Path]:
    """Check all, then run what is unfinished. Return the runs that failed; the others go on."""
    gpus, most_ranks = torch.cuda.device_count(), max(x.parallel.ranks for x in configs)
    if 0 < gpus < at_once * most_ranks:
        raise UserError(f"{at_once} runs of {most_ranks} ranks need more than the {gpus} GPUs here")
    site = SiteProfile(array_size=1, gpus_per_node=gpus)
    with expecting_parents(configs):
        plans = [(x, plan_stages(x, site, others=others)) for x, *others in by_run(configs)]
    check_shared_data(stages for _, stages in plans)
    runner = _Runner(at_once, most_ranks if gpus else 0)
    with catching_stops(), ThreadPoolExecutor(at_once) as pool:
        futures: dict[Path | None, Future[bool]] = {}
        for config, stages in plans:  # a run comes after the one that it starts from
            parent = futures.get(config.init_from)
            futures[config.run_dir] = pool.submit(runner.run, config, stages, parent)
        while wait(futures.values(), 0.1).not_done:
            if stop_requested():
                runner.stop()
        if stop_requested():
            raise StoppedError
    return [x.run_dir for x, _ in plans if not futures[x.run_dir].result()]


class _Runner:
    def __init__(self, slots: int, gpus_a_slot: int) -> None:
        self._slots, self._gpus, self._free = slots, gpus_a_slot, list(range(slots))
        self._preparing, self._running = threading.Lock(), set[subprocess.Popen[bytes]]()

    def run(self, config: Config, stages: list[Stage], parent: Future[bool] | None) -> bool:
        if parent and config.init_from and not parent.result() and not stop_requested():
            start = checkpoint_path(config.init_from, config.init.step or 0)
            if not (start.exists() or checkpoint_paths(config.run_dir)):
                print(f"{config.run_dir.name}: not started, as {config.init_from.name} failed")
                return False
        frozen, slot = freeze_config(config), self._free.pop()
        try:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in (frozen.files | stage_files(stages)).items():
                    Path(folder, name).parent.mkdir(exist_ok=True)
                    Path(folder, name).write_bytes(content)
                environment = dict(os.environ) | frozen.secrets
                environment |= share_of_machine(slot, self._slots, self._gpus)
                with self._preparing:  # the runs may share their data
                    raw = [x for x in stages if x.owner != config.run_dir and not x.output.exists()]
                    if not all(self._call(x, folder, environment) for x in raw):
                        return False
                own = [x for x in stages if x.owner == config.run_dir and not x.done]
                own = [x for x in own if x.label != "report"]  # one report compares them all
                if not own:
                    print(f"{config.run_dir.name}: finished already", flush=True)
                failed = set[str]()  # one evaluation's failure does not stop the run's others
                for stage in own:
                    if failed & set(stage.after) or not self._call(stage, folder, environment):
                        failed.add(stage.label)
                return not failed
        finally:
            self._free.append(slot)

    def stop(self) -> None:
        while self._running:
            self._running.pop().send_signal(signal.SIGTERM)

    def _call(self, stage: Stage, folder: str, environment: dict[str, str]) -> bool:
        if stop_requested():
            return False
        print(f"{stage.owner.name}: {stage.label}", flush=True)
        line = [sys.executable, "-P", "-m", "pretrain", *stage.arguments]
        # Through a pipe, a stage prints a line now and then instead of a bar.
        with subprocess.Popen(
            line, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process:  # fmt: skip
            self._running.add(process)
            for text in io.TextIOWrapper(process.stdout or io.BytesIO(), errors="replace"):
                if text.strip():
                    print(f"{stage.owner.name}:   {text.rstrip()}", file=sys.stderr, flush=True)
        self._running.discard(process)
        return process.returncode == 0
