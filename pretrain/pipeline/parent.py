"""What a submitted run takes from `init_from`, which may itself be still in the queue."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from data_prep.dataset import Dataset
from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.checkpoint.manifest import TOKENIZER
from pretrain.checkpoint.paths import checkpoint_path
from pretrain.config import Config
from pretrain.data.staging import resolve
from pretrain.errors import UserError
from pretrain.model.from_config import architecture_from
from pretrain.model.user_code import load_user_code
from pretrain.runs import init_from
from pretrain.runs.pins import pin
from pretrain.runs.planned import Planned, expecting, read_planned
from pretrain.slurm.record import Submission, owner_key
from slurm_helpers import commands


def pin_step(config: Config) -> Config:
    """Fill in `init.step`, since that run may go on. A second `submit` chooses the same."""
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


def awaited_parent(config: Config) -> Planned | None:
    """The run in `init_from`, if it has been submitted and has yet to save `init.step`."""
    if not config.init_from or latest_checkpoint(config.run_dir):
        return None
    if not isinstance(parent := init_from.expected_parent(config), Planned):
        return None
    theirs, step = parent.config, config.init.step
    last, every = theirs.train.last_step, theirs.checkpoint.milestone_every
    if step is None or step == last:
        return parent
    if not (every and 0 < step < last and step % every == 0):
        raise UserError(
            f"init.step: {parent.path} has no step {step}, and will not keep one; choose its last "
            f"({last}), a milestone, or a step that it has"
        )
    if config.init.optimizer and theirs.checkpoint.milestone_weights_only:
        raise UserError(f"init.optimizer: {parent.path} keeps only the weights of step {step}")
    return parent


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


def tokenizer_name(config: Config) -> str:
    """For preparing the run's `inputs`."""
    if parent := awaited_parent(config):
        return parent.tokenizer
    if config.init_from:
        return str(init_from.find_start(config).path / TOKENIZER)
    return resolve(config, "tokenizer", config.data.tokenizer)


def expecting_parents(configs: Sequence[Config]) -> AbstractContextManager[None]:
    """For checking those of `configs` that start from another of them."""
    parents = {x.init_from for x in configs}
    return expecting({x.run_dir: planned_run(x) for x in configs if x.run_dir in parents}.values())


def planned_run(config: Config) -> Planned:
    """For the runs that may be queued behind this one."""
    before: init_from.Parent | None = latest_checkpoint(config.run_dir)
    if config.init_from and not before:
        before = init_from.expected_parent(config)
    sizes, first = architecture_from(config, 1), next(iter(config.data.named_sources().values()))
    return Planned(
        config.run_dir,
        config.record(),
        sizes,
        before.first_seq_len if before else config.train.seq_len,
        init_from.gate_shapes(sizes, load_user_code(config.model)),
        str(Dataset(first.path).tokenizer_dir) if first.is_prepared else tokenizer_name(config),
    )
