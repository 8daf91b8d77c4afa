"""Cross-entropy over a vocabulary that is split across ranks, a chunk of tokens at a time.

Each chunk's gradients are taken while its logits exist, so the full logits never do.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

IGNORED = -100
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 27}


def summed_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab_size: int,
    group: dist.ProcessGroup,
    compiled: bool = False,
    z_loss: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Compute the loss of `hidden`, [tokens, width], under this rank's `weight`, [rows, width].

    Rows past `vocab_size` are padding.

    Return what to minimise, and its two parts: the cross-entropy and the z-loss. Every rank gets
    the same values, and its own rows' share of `hidden`'s gradient.
    """
    settings = (vocab_size, group, compiled, z_loss, torch.is_grad_enabled())
    return _ChunkedLoss.apply(hidden, weight, targets, *settings)


def chunk_tokens(tokens: int, rows: int, device: str) -> int:
    """Return the size of equal chunks that have at most twice `CHUNK_LOGITS` logits each.

    A short last chunk would cost as much as any other in its pass over the weight's gradient.
    """
    most = max(256, 1 << (CHUNK_LOGITS[device] // rows).bit_length())  # divides the usual lengths
    return math.ceil(tokens / math.ceil(tokens / most))


def _normaliser(logits: Tensor, targets: Tensor, real_rows: int) -> Tensor:
    """Return this rank's log-sum-exp, and the target's logit if here or else 0: [2, tokens]."""
    here = (targets >= 0) & (targets < real_rows)
    chosen = logits.gather(1, targets.where(here, 0)[:, None])[:, 0].float().where(here, 0)
    if real_rows == 0:
        return torch.stack([torch.full_like(chosen, -math.inf), chosen])
    return torch.stack([logits[:, :real_rows].float().logsumexp(1), chosen])


def _logit_gradient(
    logits: Tensor, targets: Tensor, lse: Tensor, real_rows: int, d_lse: Tensor | None
) -> Tensor:
    """Return the loss's gradient for the logits. In float32 it overwrites them."""
    rows = torch.arange(logits.shape[1], device=logits.device)
    gradient = logits.float().sub_(lse[:, None]).exp_().masked_fill_(rows >= real_rows, 0)
    if d_lse is not None:
        gradient *= d_lse[:, None]
    if torch.compiler.is_compiling():  # fuses into one pass, which a scatter would not
        return (gradient - (rows == targets[:, None]).float()).to(logits.dtype)
    here = (targets >= 0) & (targets < real_rows)
    gradient.scatter_add_(1, targets.where(here, 0)[:, None], -here.float()[:, None])
    return gradient.to(logits.dtype)


@functools.cache
def _kernels(compiled: bool) -> tuple[Callable[..., Tensor], ...]:
    if compiled:
        return torch.compile(_normaliser), torch.compile(_logit_gradient)
    return _normaliser, _logit_gradient


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        vocab_size: int,
        group: dist.ProcessGroup,
        compiled: bool,
        z_loss: float,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        normaliser, logit_gradient = _kernels(compiled)
        first_row = group.rank() * len(weight)
        real_rows = min(max(vocab_size - first_row, 0), len(weight))
        counted, targets = targets != IGNORED, targets - first_row
        losses = hidden.new_zeros(2, dtype=torch.float32)
        d_hidden, d_weight = torch.empty_like(hidden), None

        size = chunk_tokens(len(hidden), len(weight), hidden.device.type)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            logits = hidden[chunk] @ weight.T
            parts = losses.new_empty(group.size(), 2, len(logits))
            dist.all_gather(list(parts), normaliser(logits, targets[chunk], real_rows), group)
            lse = parts[:, 0].logsumexp(0)
            by_token = torch.stack([lse - parts[:, 1].sum(0), z_loss * lse.square()])
            losses += by_token.where(counted[chunk], 0).sum(1)
            if training:
                d_lse = 1 + 2 * z_loss * lse if z_loss else None
                lse = lse.where(counted[chunk], math.inf)  # no probability, and so no gradient
                d_logits = logit_gradient(logits, targets[chunk], lse, real_rows, d_lse)
                torch.mm(d_logits, weight, out=d_hidden[chunk])
                if d_weight is not None and d_logits.dtype == d_weight.dtype:
                    d_weight.addmm_(d_logits.T, hidden[chunk])  # with no copy of the weight's size
                elif d_weight is not None:
                    d_weight += d_logits.T @ hidden[chunk]
                elif weight.requires_grad:
                    d_weight = (d_logits.T @ hidden[chunk]).float()
        ctx.save_for_backward(d_hidden, d_weight)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = ctx.saved_tensors
        # With no dimensions, CUDA would round the scale to the other factor's dtype.
        scale = d_loss.view(1, 1)

        def scaled(gradient: Tensor) -> Tensor:
            return torch.mul(gradient, scale, out=d_hidden.new_empty(gradient.shape))

        return scaled(d_hidden), None if d_weight is None else scaled(d_weight), *[None] * 6
