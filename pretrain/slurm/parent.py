"""Queue a run behind its `init_from`: choose the step, keep it, and find the job to wait for."""

import sys
from pathlib import Path

from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.checkpoint.paths import checkpoint_path
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.pipeline.parent import awaited_parent
from pretrain.runs import init_from
from pretrain.runs.pins import pin
from pretrain.runs.planned import Planned, read_planned
from slurm_helpers import commands

from .record import Submission, owner_key


def with_init_step(config: Config) -> Config:
    """Fix which step of `init_from` to start from, since that run may go on meanwhile."""
    if not config.init_from or config.init.step is not None:
        return config
    planned, step = read_planned(config.init_from), None
    if own := latest_checkpoint(config.run_dir):
        step = own.settings["init"]["step"]
    elif planned and Submission.load(config.run_dir).behind == config.init_from:
        step = planned.config.train.last_step
    elif isinstance(parent := init_from.expected_parent(config), Planned):
        step = parent.config.train.last_step
    else:
        step = parent.step
        if planned and step < (last := planned.config.train.last_step):
            print(
                f"{config.run_dir} starts from step {step:,} of {config.init_from}, which is not "
                f"finished. To wait for its end, submit with init.step={last}.",
                file=sys.stderr,
            )
    return config.model_copy(update={"init": config.init.model_copy(update={"step": step})})


def pin_parent(config: Config) -> list[Path]:
    """Have `init_from` keep its step until this run has saved one. Return the pin, if any."""
    if not config.init_from or config.init.step is None or latest_checkpoint(config.run_dir):
        return []
    return pin(config.init_from, config.init.step, config.run_dir)


def parent_job(config: Config, cluster: str | None) -> int | None:
    """The job that the training must wait for. It asks Slurm only if there should be one."""
    if not (parent := awaited_parent(config)):
        return None
    step = config.init.step or parent.config.train.last_step
    for job in commands.settled_queue((owner_key(parent.path),), cluster):
        if job.name.startswith("train-"):
            return job.id
    if checkpoint_path(parent.path, step).exists():  # it has just ended
        return None
    raise UserError(
        f"init_from: {parent.path} has no step {step}, and no job in the queue; submit that run "
        "first, to the same cluster, or give another init.step"
    )
