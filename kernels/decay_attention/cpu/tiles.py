"""The CPU backend's tiles, and how it computes those below the diagonal.

In such a rectangle, the decay is folded into two more columns of q and k. Put the pivot where the
keys end, and let lead = clock_i − pivot and lag = pivot − clock_j. Then

    −rate · exposure · (lead + lag) = [−rate · lead, −rate] · [exposure, exposure · lag]

and both products have one sign, so nothing cancels. On the diagonal they would not.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..block import Block, Gradients, Partial, is_learned, key_norms, norms, working_dtype
from .dense import (
    LOG2_E,
    LOWEST_EXPONENT,
    Dense,
    Rows,
    dense_forward,
    narrowed_clock,
)

fused_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

STRIP = 64  # queries
_PAIRS_IN_CACHE = 1 << 18  # the backward pass writes out this many logits at a time


class Tiles(NamedTuple):
    """A batch of tiles. Indices run over batch × query heads × tokens.

    A tile that is smaller than its batch repeats its first row or column. Any other token could
    bring in another sequence's NaN.
    """

    rows: Tensor  # [tiles, height]
    columns: Tensor  # [tiles, width]
    pivot: Tensor | None = None  # [tiles, 1]: a rectangle's last key. None on the diagonal
    repeated_rows: Tensor | None = None  # bool, like `rows`
    repeated_columns: Tensor | None = None
    starts: Sequence[int] = ()  # on the diagonal: each strip's first column


class Decay(NamedTuple):
    rate: Tensor
    query_clock: Tensor
    query_norm: Tensor  # times |scale|
    exposure: Tensor | None
    key_clock: Tensor
    key_norm: Tensor


class Window(NamedTuple):
    """A query sees the keys whose position is its `earliest` or later."""

    earliest: Tensor
    position: Tensor


class Tables:
    """A block's tensors, flattened so that tiles can gather from them."""

    def __init__(self, block: Block) -> None:
        queries, keys = block.queries, block.keys
        batch, heads, self.m, self.d = queries.q.shape
        _, kv_heads, self.n, _ = keys.k.shape
        self.heads, self.group, self.scale = batch * heads, heads // kv_heads, block.scale
        self.dtype, self.learned_clock = working_dtype(queries.q), is_learned(keys.clock)
        self.q, self.k, self.v = map(flattened, (queries.q, keys.k, keys.v))

        def per_head(x: Tensor | None) -> Any:
            if x is None:
                return None
            x = x if x.ndim == 3 else x[:, None]
            return flattened(x[:, :, None].expand(-1, -1, heads // x.shape[1], -1).flatten(2))

        self.query_doc, self.key_doc = per_head(queries.doc), per_head(keys.doc)
        self.key_mask = per_head(keys.mask)
        self.window = None
        if block.window is not None:
            earliest = per_head(queries.position) - (block.window - 1)
            self.window = Window(earliest, per_head(keys.position))
        self.decay = None
        if queries.rate is not None:
            query_clock = per_head(narrowed_clock(queries.clock, self.dtype))
            # No key is later than a query, so the keys' clock is exact in the queries' dtype.
            self.decay = Decay(
                rate=per_head(queries.rate),
                query_clock=query_clock,
                query_norm=norms(self.q).mul_(abs(block.scale)),
                exposure=per_head(keys.exposure),
                key_clock=per_head(keys.clock).to(query_clock.dtype),
                key_norm=per_head(key_norms(keys.k, keys.mask)),
            )

    def shared(self, columns: Tensor) -> Tensor:
        """Turn tiles' indices by query head into indices by key/value head."""
        if self.group == 1:
            return columns
        head = columns[:, :1] // self.n
        return columns - (head - head // self.group) * self.n


def flattened(x: Tensor) -> Tensor:
    """Make a table of [batch, heads, tokens, ...], with a row for each token of each head."""
    return x.flatten(0, 2).contiguous()


def take(table: Tensor | None, indices: Tensor) -> Any:
    """`table[indices]`, but faster, and None for None."""
    if table is None:
        return None
    return table.index_select(0, indices.flatten()).view(indices.shape + table.shape[1:])


def rectangles_forward(tables: Tables, tiles: Tiles) -> Partial:
    q, k, v = gathered(tables, tiles)
    fold, hidden, d = _fold(tables, tiles), _hidden(tables, tiles), tables.d
    if fold is not None:
        # In v, the keys' two columns make the output carry the row's mean distance.
        q, k, v = _joined(q, *fold.of_q), _joined(k, *fold.of_k), _joined(v, *fold.of_k)
    if not q.is_cpu:
        out, lse, _ = dense_forward(Dense(q, k, v, hidden)).divided()
    else:
        mask = None if hidden is None else torch.where(hidden, -math.inf, q.new_zeros(()))[:, None]
        fused = fused_forward(q[:, None], k[:, None], v[:, None], attn_mask=mask, scale=1.0)
        out, lse = (x[:, 0] for x in fused)
        if mask is not None:  # the kernel gives an empty row an lse of 0
            lse = lse + mask[:, 0].amax(-1)
    distance = None if fold is None else fold.lead * out[..., d] + out[..., d + 1]
    return Partial(out[..., :d], lse, distance)


def rectangles_backward(tables: Tables, tiles: Tiles, rows: Rows) -> Gradients:
    if tiles.repeated_rows is not None:
        rows.lse.masked_fill_(tiles.repeated_rows, math.inf)

    q, k, v = gathered(tables, tiles)
    fold, d = _fold(tables, tiles), tables.d
    of_q, of_k = ((), ()) if fold is None else (fold.of_q, fold.of_k)
    # One more column has the products subtract lse and delta, and makes dq's last column Σ dS.
    q, k = _joined(q, *of_q, -rows.lse), _joined(k, *of_k, 1)
    d_out, v = _joined(rows.d_out, -rows.delta), _joined(v, 1)
    key_gates = tables.decay is not None and tables.decay.exposure is not None
    wanted = d + 2 if key_gates or tables.learned_clock else d
    dq, dk, dv = _rectangle_backward(q, k, v, d_out, _hidden(tables, tiles), wanted)
    if fold is None or rows.distance is None:
        return Gradients(dq[..., :d], None, None, dk, dv, None, None)
    return Gradients(
        q=dq[..., :d],
        # Centred on the row's mean distance, for the reason that `dense_backward` gives.
        rate=rows.distance * dq[..., d + 2] - fold.lead * dq[..., d] - dq[..., d + 1],
        query_clock=q[..., d + 1] * dq[..., d] if tables.learned_clock else None,
        k=dk[..., :d],
        v=dv,
        exposure=dk[..., d] + fold.lag * dk[..., d + 1] if key_gates else None,
        key_clock=-k[..., d] * dk[..., d + 1] if tables.learned_clock else None,
    )


def _rectangle_backward(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, hidden: Tensor | None, wanted: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return dq, the first `wanted` columns of dk, and dv.

    q·k must be the logarithm of a pair's weight, and d_out·v the weight's gradient less delta.
    The weights are laid out as [keys, queries], which suits the products best. That, and exp2,
    make this faster than torch's fused backward pass.
    """
    # Transposing rows that are a power of two apart is slow, so they get some room between them.
    dq = q.new_zeros(len(q), q.shape[2], q.shape[1] + 16)[..., :-16]
    dk, dv = k.new_empty(*k.shape[:2], wanted), v.new_empty(*v.shape[:2], v.shape[2] - 1)
    step = max(1, _PAIRS_IN_CACHE // q.shape[:2].numel())
    # Reused, so that they stay in the cache and the allocator does not map them again and again.
    weights, d_weights = q.new_empty(0), q.new_empty(0)
    for first in range(0, k.shape[1], step):
        keys = slice(first, first + step)
        # Scaled after the product, so that the logits round as they did in the forward pass.
        torch.bmm(k[:, keys], q.mT, out=weights.resize_(0)).mul_(LOG2_E)
        # The cap is for huge logits, which rounding could still lift far above their row's lse.
        weights.clamp_(LOWEST_EXPONENT, 0).exp2_()
        if hidden is not None:
            weights.mul_(~hidden.mT[:, keys])  # several times faster than masked_fill_
        dv[:, keys] = weights.bmm(d_out[..., :-1])
        d_logits = weights.mul_(torch.bmm(v[:, keys], d_out.mT, out=d_weights.resize_(0)))
        dk[:, keys] = d_logits.bmm(q[..., :wanted])
        dq.baddbmm_(k[:, keys].mT, d_logits)
    return dq.mT, dk, dv


class _Fold(NamedTuple):
    """A rectangle's decay, as the two columns that q and k each gain."""

    of_q: tuple[Tensor, Tensor]
    of_k: tuple[Tensor | int, Tensor]
    lead: Tensor
    lag: Tensor


def _fold(tables: Tables, tiles: Tiles) -> _Fold | None:
    if (decay := tables.decay) is None:
        return None
    lead, lag = lead_and_lag(decay, tiles)
    slope, exposure = -take(decay.rate, tiles.rows), take(decay.exposure, tiles.columns)
    of_k = (1, lag) if exposure is None else (exposure, exposure * lag)
    return _Fold((slope * lead, slope), of_k, lead, lag)


def lead_and_lag(decay: Decay, rectangles: Tiles) -> tuple[Tensor, Tensor]:
    """How far on the clock each query is after the pivot, and each key before it."""
    pivot = decay.key_clock[rectangles.pivot]
    lead = take(decay.query_clock, rectangles.rows) - pivot
    lag = pivot - take(decay.key_clock, rectangles.columns)
    return lead.to(decay.key_norm.dtype), lag.to(decay.key_norm.dtype)


def gathered(tables: Tables, tiles: Tiles) -> tuple[Tensor, Tensor, Tensor]:
    """The tiles' scaled q, k and v, in the working dtype."""
    shared = tables.shared(tiles.columns)
    k, v = (take(x, shared).to(tables.dtype) for x in (tables.k, tables.v))
    return take(tables.q, tiles.rows).to(tables.dtype).mul_(tables.scale), k, v


def _joined(vectors: Tensor, *columns: Tensor | int) -> Tensor:
    """`vectors` with more columns at their end."""
    d = vectors.shape[2]
    joined = vectors.new_empty(*vectors.shape[:2], d + len(columns))
    joined[..., :d] = vectors
    for index, column in enumerate(columns, d):
        joined[..., index] = column
    return joined


def _hidden(tables: Tables, tiles: Tiles) -> Tensor | None:
    """[tiles, height or 1, width]: repeated columns, and pairs beyond the window. None if none."""
    hidden = None if tiles.repeated_columns is None else tiles.repeated_columns[:, None]
    if (window := tables.window) is not None:
        earliest, position = take(window.earliest, tiles.rows), take(window.position, tiles.columns)
        if (position.amin(1) < earliest.amax(1)).any():  # only tiles on the window's edge pay
            outside = position[:, None] < earliest[..., None]
            hidden = outside if hidden is None else outside | hidden
    return hidden
