"""Run a config on real ranks as srun would, with a fault, and hold it to an unbroken run."""

import os
import sys

import torch.distributed as dist

from pretrain.errors import RESUME_ME, StoppedError
from pretrain.runs.metrics import read_metrics
from tests.pretrain.small_runs import assert_same_curve, assert_same_state, disturb_first_weights
from tests.ranks import started

KEYS = ("parallel.context=2", "train.steps=6", "checkpoint.every=2", "train.dtype=bfloat16")


def attempt(config, fault=None, *arguments):
    """Return the ranks' exit codes and all that they printed."""
    log = config.run_dir.with_suffix(".log")
    log.write_text("")
    with started(config.parallel.ranks, _train, config, log, fault, arguments) as ranks:
        for process in ranks:
            process.join(120)
        return [process.exitcode for process in ranks], log.read_text()


def _train(config, log, fault, arguments):
    from pretrain.training.train import train

    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    sys.stderr = sys.__stderr__
    disturb_first_weights()
    if fault:
        fault(*arguments)
    try:
        train(config)
    except StoppedError:
        sys.exit(RESUME_ME)


def before_step(rank, step, action, *arguments):
    from pretrain.training.trainer import Trainer

    train_step = Trainer.train_step

    def patched(trainer):
        if (dist.get_rank(), trainer.step + 1) == (rank, step):
            action(trainer, *arguments)
        return train_step(trainer)

    Trainer.train_step = patched


def kept(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def assert_ends_unbroken(config, unbroken, *fault):
    codes, log = attempt(config, *fault)
    assert codes == [0, 0], log
    assert_same_curve(read_metrics(config.run_dir), read_metrics(unbroken), limit=0)
    assert_same_state(config.run_dir, unbroken)
    assert not (config.run_dir / "failure.txt").exists()
    return log
