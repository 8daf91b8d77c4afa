"""Attention within small tiles whose logits are written out, in plain torch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..block import Block, Gradients, Partial, is_learned, working_dtype

LOG2_E = math.log2(math.e)  # exp2 takes half the time of exp
# In base 2. Smaller weights are below float64's rounding, and their products with small gradients
# would be subnormal numbers, which are slow.
LOWEST_EXPONENT = -72.0


class Dense(NamedTuple):
    """A batch of tiles, in the working dtype."""

    q: Tensor  # [tiles, height, d], already scaled
    k: Tensor  # [tiles, width, d]
    v: Tensor
    hidden: Tensor | None  # [tiles or 1, height or 1, width or fewer]: it covers the last columns
    rate: Tensor | None = None  # [tiles, height, 1]
    elapsed: Tensor | None = None  # [tiles or 1, height, width]: clock_i − clock_j
    exposure: Tensor | None = None  # [tiles, 1, width]


class Rows(NamedTuple):
    """`Upstream`, as tables or for tiles."""

    d_out: Tensor
    delta: Tensor
    lse: Tensor
    distance: Tensor | None


class Sums(NamedTuple):
    """A softmax before its division. Weights are relative to each row's largest logit, `peak`."""

    out: Tensor  # [tiles, height, d]
    peak: Tensor  # [tiles, height, 1]
    total: Tensor  # [tiles, height]
    distance: Tensor | None

    def divided(self) -> Partial:
        lse = self.peak.squeeze(-1) + self.total.log()
        total = self.total.clamp(min=1)  # under 1 only on an empty row
        distance = None if self.distance is None else self.distance / total
        return Partial(self.out.div_(total.unsqueeze(-1)), lse, distance)


def narrowed_clock(clock: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Turn positions into floats, which are faster, if that is exact. Leave other clocks alone."""
    if clock is None or clock.is_floating_point() or clock.max() > 2**24:
        return clock
    return clock.to(dtype)


def zero_gradients(block: Block) -> Gradients:
    """Contiguous zeros for each gradient that the block has, in the working dtype."""
    queries, keys = block.queries, block.keys
    clocks = (queries.clock, keys.clock) if is_learned(keys.clock) else (None, None)
    return Gradients._make(
        None if x is None else x.new_zeros(x.shape, dtype=working_dtype(queries.q))
        for x in (queries.q, queries.rate, clocks[0], keys.k, keys.v, keys.exposure, clocks[1])
    )


def dense_forward(tiles: Dense) -> Sums:
    logits, distance = _logits(tiles)
    peak = logits.amax(-1, keepdim=True).clamp_(min=torch.finfo(logits.dtype).min)
    weights = _exp(logits.sub_(peak))
    out, total = weights.bmm(tiles.v), weights.sum(-1)
    return Sums(out, peak, total, None if distance is None else weights.mul_(distance).sum(-1))


def dense_backward(tiles: Dense, rows: Rows, learned_clock: bool) -> Gradients:
    """Each tile's share of the gradients. q's is that of the scaled q.

    With D = exposure · (clock_i − clock_j), the rate's gradient is −Σ dS·D. We subtract the row's
    mean D first. That changes nothing, since Σ dS = 0, except that the rounding error of the output
    is no longer multiplied by a distance of many thousands.
    """
    q, k, v, _, rate, elapsed, exposure = tiles
    logits, distance = _logits(tiles)
    weights = _exp(logits.sub_(rows.lse.unsqueeze(-1)))
    dv = weights.mT.bmm(rows.d_out)
    d_weights = rows.d_out.bmm(v.mT).sub_(rows.delta.unsqueeze(-1))
    d_logits = weights.mul_(d_weights)
    dq, dk = d_logits.bmm(k), d_logits.mT.bmm(q)
    if rate is None:
        return Gradients(dq, None, None, dk, dv, None, None)

    assert elapsed is not None and distance is not None and rows.distance is not None
    spare = d_weights  # still in the cache
    d_rate = torch.sub(rows.distance.unsqueeze(-1), distance, out=spare).mul_(d_logits).sum(-1)
    d_exposure = d_query_clock = d_key_clock = None
    if exposure is not None:
        d_exposure = -rate.mT.bmm(torch.mul(d_logits, elapsed, out=spare)).squeeze(1)
    if learned_clock:
        exposed = d_logits if exposure is None else d_logits.mul_(exposure)
        d_query_clock = -rate.squeeze(-1) * exposed.sum(-1)
        d_key_clock = rate.mT.bmm(exposed).squeeze(1)
    return Gradients(dq, d_rate, d_query_clock, dk, dv, d_exposure, d_key_clock)


def _logits(tiles: Dense) -> tuple[Tensor, Tensor | None]:
    """Return the logits, which are −inf where hidden, and exposure · elapsed."""
    logits, distance = tiles.q.bmm(tiles.k.mT), tiles.elapsed
    if tiles.rate is not None and distance is not None:
        if tiles.exposure is not None:
            distance = distance * tiles.exposure
        logits.addcmul_(tiles.rate, distance, value=-1)
    if tiles.hidden is not None:
        logits[..., -tiles.hidden.shape[-1] :].masked_fill_(tiles.hidden, -math.inf)
    return logits, distance


def _exp(exponent: Tensor) -> Tensor:
    return torch.threshold_(exponent.mul_(LOG2_E), LOWEST_EXPONENT, -math.inf).exp2_()
