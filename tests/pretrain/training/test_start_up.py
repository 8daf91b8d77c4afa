"""A signal that comes before there is anything to save."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch.distributed as dist

from pretrain.errors import RESUME_ME
from tests.pretrain.attempts import KEYS, assert_ends_unbroken, attempt
from tests.pretrain.small_runs import small_config


def assert_lock_is_released(run_dir):
    (claim,) = (run_dir / ".lock").iterdir()
    assert claim.read_text().rstrip().endswith("released")


def signal_while_building(rank, number):
    """One rank gets the signal inside a collective that the other never joins."""
    from pretrain.training.trainer import Trainer

    def build(*_):
        if dist.get_rank() == rank:
            subprocess.Popen(["sh", "-c", f"sleep 0.2; kill -{number:d} {os.getpid()}"])
            dist.barrier()
        time.sleep(1000)

    Trainer.__init__ = build


def test_a_signal_to_one_rank_ends_all_and_the_next_job_runs(data, tmp_path, unbroken):
    config = small_config(data, tmp_path / "run", *KEYS)
    for rank, number in [(0, signal.SIGTERM), (1, signal.SIGUSR1), (1, signal.SIGINT)]:
        codes, log = attempt(config, signal_while_building, rank, number)
        assert codes == [RESUME_ME, RESUME_ME], log
        assert log.count("Stopped while starting") == 1
        assert not (config.run_dir / "failure.txt").exists()
        assert_lock_is_released(config.run_dir)
    assert_ends_unbroken(config, unbroken)


@pytest.mark.parametrize("hanging", ["launcher", "ranks"])
def test_a_signal_during_the_imports_ends_the_command(hanging, data, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, time\n"
        "from pretrain.model.builtin_encodings import Rope\n"
        f"if ('RANK' in os.environ) == {hanging == 'ranks'}:\n"
        "    open('hanging', 'w').close()\n"
        "    time.sleep(1000)\n"
        "class Slow(Rope): pass\n"
    )
    line = ["train", "tiny", f"data.path={data}", "run_dir=run", "model.encoding=slow.py:Slow"]
    with subprocess.Popen(
        [sys.executable, "-m", "pretrain", *line, "parallel.data=2"],
        cwd=tmp_path,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    ) as launcher:
        try:
            while not (tmp_path / "hanging").exists():
                assert launcher.poll() is None
                time.sleep(0.05)
            ranks = psutil.Process(launcher.pid).children()
            launcher.terminate()
            assert launcher.wait(20) == RESUME_ME
        finally:
            launcher.kill()
    assert not any(rank.is_running() for rank in ranks)
    if hanging == "ranks":
        assert_lock_is_released(tmp_path / "run")
