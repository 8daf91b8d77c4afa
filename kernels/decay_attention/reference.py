"""The formula, written out. It holds the whole m × n matrix, and autograd differentiates it."""

import math

import torch
from torch import Tensor

from .block import Block, for_heads, working_dtype


def reference_attention(block: Block, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of a causal block."""
    weights, lse = reference_weights(block, sinks)
    v = for_heads(block.keys.v.to(weights.dtype), weights.shape[1])
    return (weights @ v).to(block.queries.q.dtype), lse


def reference_weights(block: Block, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """[batch, heads, m, n], and the log-sum-exp. A row sums to 1 less its sink's share."""
    queries, keys = block.queries, block.keys
    dtype = working_dtype(queries.q)
    group = queries.q.shape[1] // keys.k.shape[1]
    k = keys.k.to(dtype).repeat_interleave(group, 1)
    m, n = queries.q.shape[2], k.shape[2]

    logits = block.scale * queries.q.to(dtype) @ k.mT
    if queries.rate is not None:
        assert queries.clock is not None and keys.clock is not None
        distance = (queries.clock[..., :, None] - keys.clock[..., None, :]).to(dtype)
        if keys.exposure is not None:
            distance = distance * keys.exposure.repeat_interleave(group, 1)[..., None, :]
        logits = logits - queries.rate[..., None] * distance

    visible = torch.ones(m, n, dtype=torch.bool, device=k.device).tril(n - m)
    if queries.doc is not None and keys.doc is not None:
        visible = visible & (queries.doc[:, None, :, None] == keys.doc[:, None, None, :])
    if keys.mask is not None:
        visible = visible & keys.mask[:, None, None, :]
    if block.window is not None:
        assert queries.position is not None and keys.position is not None
        back = queries.position[:, None, :, None] - keys.position[:, None, None, :]
        visible = visible & (back < block.window)

    # An empty row keeps finite logits, so that its gradient is 0 and not NaN.
    empty = ~visible.any(-1, keepdim=True)
    logits = logits.masked_fill(~visible, -math.inf).masked_fill(empty, 0)
    weights = logits.softmax(-1).masked_fill(empty, 0)
    lse = logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    if sinks is not None:
        weights = weights * torch.sigmoid(logits.logsumexp(-1) - sinks[:, None])[..., None]
        lse = torch.logaddexp(lse, sinks[:, None])
    return weights, lse.detach()
