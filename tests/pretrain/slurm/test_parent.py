"""Which step of a submitted, unfinished run another one starts from. It needs no Slurm."""

import shutil

from pretrain.pipeline.parent import awaited_parent, planned_run
from pretrain.runs.folder import JOB_FILES
from pretrain.slurm.parent import with_init_step
from pretrain.slurm.record import Submission
from tests.pretrain.attempts import KEYS
from tests.pretrain.small_runs import small_config


def test_a_run_waits_only_for_a_step_that_is_not_there(data, unbroken, tmp_path, capsys):
    parent, child = shutil.copytree(unbroken, tmp_path / "parent"), tmp_path / "child"
    for run in (parent, child):
        (run / JOB_FILES).mkdir(parents=True)
    keys = [*KEYS, "train.steps=20", "checkpoint.milestone_every=10"]
    planned_run(small_config(data, parent, *keys)).save()

    def start(*more):
        config = with_init_step(small_config(data, child, f"init_from={parent}", *more))
        return config.init.step, awaited_parent(config) is not None

    assert start() == (6, False)
    assert "To wait for its end, submit with init.step=20" in capsys.readouterr().err
    for step, waits in ((4, False), (10, True), (20, True)):
        assert start(f"init.step={step}") == (step, waits)
    Submission(behind=parent).save(child)  # it was queued before the parent's first checkpoint
    assert start() == (20, True)
