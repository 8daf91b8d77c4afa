"""The learning rate at each step."""

import math

from pretrain.config.training import TrainConfig


def learning_rate(train: TrainConfig, step: int) -> float:
    """Return the learning rate of a step, from 1: `lr` after warm-up, `final_lr` of it at last."""
    warmup = train.steps_of_warmup
    if step <= warmup:
        return train.lr * step / warmup
    if train.schedule == "wsd":
        cooldown = min(train.steps_of_cooldown, train.steps - warmup)
        height = min(1, (train.steps - step) / cooldown) if cooldown else 1
    else:
        progress = (step - warmup - 1) / max(1, train.steps - warmup - 1)
        height = (1 + math.cos(math.pi * progress)) / 2
    return train.lr * (train.final_lr + (1 - train.final_lr) * height)
