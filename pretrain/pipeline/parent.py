"""What a planned run takes from `init_from`, which may itself be still waiting to train."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from data_prep.dataset import Dataset
from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.checkpoint.manifest import TOKENIZER
from pretrain.config import Config
from pretrain.data.staging import resolve
from pretrain.errors import UserError
from pretrain.model.from_config import architecture_from
from pretrain.model.user_code import load_user_code
from pretrain.runs import init_from
from pretrain.runs.planned import Planned, expecting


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


def tokenizer_name(config: Config) -> str:
    """The tokenizer that prepares the run's `inputs`: its parent's, if it has one."""
    if parent := awaited_parent(config):
        return parent.tokenizer
    if config.init_from:
        return str(init_from.find_start(config).path / TOKENIZER)
    return resolve(config, "tokenizer", config.data.tokenizer)


def expecting_parents(configs: Sequence[Config]) -> AbstractContextManager[None]:
    """A block in which those of `configs` that start from another of them can be checked."""
    parents = {x.init_from for x in configs}
    return expecting({x.run_dir: planned_run(x) for x in configs if x.run_dir in parents}.values())


def planned_run(config: Config) -> Planned:
    """Describe the run's future checkpoints, for the runs that may be queued behind it."""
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
