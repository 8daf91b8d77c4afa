"""`run_here`, with stages that stand in for a run's."""

import os
import signal
import time
from pathlib import Path
from unittest import mock

import psutil

from pretrain.config import Config
from pretrain.jobs import Job
from pretrain.pipeline import local
from pretrain.pipeline.stages import Stage
from pretrain.processes import Child


class SlowToSave(Job):
    command: str = "train"
    folder: Path

    def run(self):
        signal.signal(signal.SIGTERM, lambda *_: (self.folder / "saving").touch())
        (self.folder / f"began-{os.getpid()}").touch()
        time.sleep(90)


def sweep_of_two(folder):
    def stages(config, *_, **__):
        return [Stage("train", SlowToSave(folder=folder), folder / "none", False, config.run_dir)]

    with mock.patch.object(local, "plan_stages", stages):
        local.run_here([Config(run_dir=folder / name) for name in "ab"])


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    printed = []
    with Child(sweep_of_two, tmp_path, output=printed.append) as sweep:
        for pattern in ("began-*", "saving"):
            while not any(tmp_path.glob(pattern)):
                assert sweep.poll() is None, "".join(printed)
                time.sleep(0.02)
            (stage,) = psutil.Process(sweep.pid).children()
            sweep.send_signal(signal.SIGINT)
        sweep.wait(seconds=30)
        assert sweep.poll() == 130
    assert not stage.is_running() and len(list(tmp_path.glob("began-*"))) == 1
    assert "out of memory" not in "".join(printed)
