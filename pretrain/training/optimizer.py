"""The optimizer. It declares its state, and checkpoints, plans and ZeRO go by that."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pretrain.config.training import TrainConfig

from .muon import Muon

Groups = list[dict[str, Any]]


class OptimizerSpec(NamedTuple):
    build: Callable[[Groups, TrainConfig], torch.optim.Optimizer]
    """ZeRO gives it flat float32 slices of the parameters."""
    states: tuple[str, ...]
    """Its state tensors other than `step`. Each has the parameter's shape, and starts at zero."""
    hidden_states: tuple[str, ...] = ()
    """If there are any, the hidden matrices have these instead, in a group marked `hidden`."""

    def states_of(self, hidden: bool) -> tuple[str, ...]:
        return self.hidden_states if hidden and self.hidden_states else self.states

    @property
    def all_states(self) -> set[str]:
        return {*self.states, *self.hidden_states}


def _adamw(
    groups: Groups, train: TrainConfig, kind: type[torch.optim.AdamW] = torch.optim.AdamW
) -> torch.optim.Optimizer:
    # torch's fused Adam, because DeepSpeed's own would need nvcc at run time.
    return kind(groups, train.lr, (train.beta1, train.beta2), fused=True)


ADAMW = OptimizerSpec(_adamw, states=("exp_avg", "exp_avg_sq"))
MUON = OptimizerSpec(functools.partial(_adamw, kind=Muon), ADAMW.states, ("momentum",))


def choose_optimizer(train: TrainConfig) -> OptimizerSpec:
    return MUON if train.optimizer == "muon" else ADAMW
