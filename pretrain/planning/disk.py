"""The bytes and files that a run's checkpoints take."""

from typing import NamedTuple

from pretrain.config import Config
from pretrain.training.sizes import ModelSizes

_OTHER_FILES = 4  # the manifest, the probe and the tokenizer's two


class Usage(NamedTuple):
    size: int
    files: int


def checkpoint(model: ModelSizes, config: Config, with_optimizer: bool = True) -> Usage:
    """The size of one checkpoint. Each rank writes a file of weights and one of optimizer state."""
    size = round(4 * (1 + with_optimizer * model.optimizer_states) * model.trained)
    size += model.itemsize * (model.parameters - model.trained)
    own_classes = len(config.model.user_classes)
    return Usage(size, config.parallel.ranks * (1 + with_optimizer) + _OTHER_FILES + own_classes)


def kept_steps(config: Config) -> tuple[int, int]:
    """Count the newest checkpoints, and the older milestones, that a finished run keeps."""
    settings, last = config.checkpoint, config.train.steps
    periods = [x for x in (settings.every, settings.milestone_every) if x]
    newest, oldest = 1, last
    while newest < settings.keep and (step := max((oldest - 1) // x * x for x in periods)):
        newest, oldest = newest + 1, step
    return newest, (oldest - 1) // settings.milestone_every if settings.milestone_every else 0


def all_checkpoints(model: ModelSizes, config: Config, extra: int = 0) -> Usage:
    """The size of the checkpoints that a finished run keeps, and of `extra` whole ones."""
    newest, milestones = kept_steps(config)
    whole = checkpoint(model, config)
    old = checkpoint(model, config, not config.checkpoint.milestone_weights_only)
    return Usage._make(
        (newest + extra) * x + milestones * y for x, y in zip(whole, old, strict=True)
    )
