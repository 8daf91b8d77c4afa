"""Losses that a layer adds to the model's: the reach penalty, and an encoding's own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

AUXILIARY_LOSSES = ("reach_penalty", "encoding_loss")  # as they are logged


class AuxiliaryWeights(NamedTuple):
    scale: Tensor  # turns a sum over this rank's heads and tokens into its term of the step's mean
    reach_penalty: float  # 0 until it begins


def with_loss(hidden: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
    """Return `hidden`, whose backward pass now also minimises `scale` times `loss`.

    So the loss need not be handed through recomputed layers and pipeline stages to the last one.
    """
    return _WithLoss.apply(hidden, loss, scale)


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
        ctx.d_loss = scale.to(loss.dtype)
        return hidden

    @staticmethod
    def backward(ctx: Any, d_hidden: Tensor) -> tuple[Tensor, Tensor, None]:
        return d_hidden, ctx.d_loss, None
