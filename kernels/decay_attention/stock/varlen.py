"""torch's own kernels, for blocks with no decay whose documents the host knows.

Where no window cuts them, cuDNN gets a block whose rows are each one document, and the bulk of
a packed row's long documents. All else goes to torch's variable-length FlashAttention. These are
the operators under SDPA and `varlen_attn`, since a ring hop must hand the whole row's log-sum-exp
to the backward pass.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..block import (
    Block,
    Gradients,
    Partial,
    Segments,
    Upstream,
    cut,
    cut_gradients,
    dense_rows,
    laid_out_like,
    working_dtype,
)
from .bands import band_pairs, banded_backward, banded_forward, segments_of

aten = torch.ops.aten
# cuDNN plans anew for each length, so of a packed document it gets a multiple of this many tokens.
_CUDNN_GRAIN = 2048

_Place = tuple[slice, slice, slice]  # in [batch, heads, tokens, ...]


def forward(block: Block, running: Partial | None, dtype: torch.dtype) -> tuple[Partial, Tensor]:
    if running is not None and _is_empty(block):
        return running, running.lse.new_zeros(running.lse.shape[:2], dtype=torch.long)
    if parts := _parts_for_cudnn(block):
        (diagonal, _), (past, _) = parts
        total, pairs = forward(diagonal, running, working_dtype(block.queries.q))
        return total, pairs + forward(past, total, total.out.dtype)[1]
    return banded_forward(_forward, block, running, dtype)


def backward(
    block: Block, upstream: Upstream, totals: Gradients | None, dtype: torch.dtype
) -> Gradients:
    if totals is not None and _is_empty(block):
        return totals
    if totals is not None and (parts := _parts_for_cudnn(block)):
        for part, columns in parts:
            backward(part, upstream, cut_gradients(totals, slice(None), columns), dtype)
        return totals
    return banded_backward(_backward, block, upstream, totals, dtype)


def _forward(block: Block, left: int | None, dtype: torch.dtype) -> tuple[Partial, Tensor]:
    segments, (batch, heads, m, _) = segments_of(block), block.queries.q.shape
    q, k, v = vectors = dense_rows(block.queries.q, block.keys.k, block.keys.v)
    if left is None and segments.whole and _suits_cudnn(block, q, k, v):
        out, lse = _cudnn_forward(block, q, k, v)
    else:
        places, rest = _long_documents(block, left, q, k, v)
        out, lse, *_ = aten._flash_attention_forward(
            *map(_packed, vectors), *_layout(rest), 0.0, block.causal, False,
            scale=block.scale, **_window(block, left),
        )  # fmt: skip
        out, lse = _unpacked(out, batch), lse.unflatten(1, (batch, m)).transpose(0, 1)
        lse = lse.nan_to_num(math.nan, -math.inf, -math.inf)  # it marks an empty row with +inf
        for place in places:
            out[place], lse[place] = _cudnn_forward(block, q[place], k[place], v[place])
    pairs = _pairs(block, segments, left).view(batch, 1, -1).sum(-1).expand(-1, heads)
    return Partial(out.to(dtype), lse, None), pairs


def _backward(block: Block, left: int | None, upstream: Upstream, dtype: torch.dtype) -> Gradients:
    q, k, v = dense_rows(block.queries.q, block.keys.k, block.keys.v)
    d_out, out = dense_rows(upstream.d_out, upstream.out)
    vectors = (d_out, q, k, v, out)
    places: list[_Place] = []
    if left is None and segments_of(block).whole and _suits_cudnn(block, q, k, v):
        results = _cudnn_backward(block, *vectors, upstream.lse)
    else:
        places, rest = _long_documents(block, left, q, k, v)
        lse = upstream.lse.transpose(0, 1).flatten(1).contiguous()
        seed = q.new_empty(2, dtype=torch.uint64)  # only dropout reads it
        results = aten._flash_attention_backward(
            *map(_packed, vectors), lse, *_layout(rest), 0.0, block.causal, seed, seed[0],
            scale=block.scale, **_window(block, left),
        )  # fmt: skip
        results = [_unpacked(x, len(q)) for x in results]
    dq, dk, dv = (x.to(dtype) for x in results)
    for place in places:
        parts = _cudnn_backward(block, *(x[place] for x in (*vectors, upstream.lse)))
        for total, part in zip((dq, dk, dv), parts, strict=True):
            total[place].add_(part)
    return Gradients(dq, None, None, dk, dv, None, None)


def _cudnn_forward(block: Block, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, True, 0.0, block.causal, scale=block.scale
    )
    return out, lse.view(q.shape[:3])


def _cudnn_backward(block: Block, *tensors: Tensor) -> Any:
    d_out, q, k, v, out, lse = tensors
    # torch caches cuDNN's plan by the strides of q, k and v, so these must be as in SDPA.
    d_out, out = (laid_out_like(torch.empty_like(q, device="meta"), x) for x in (d_out, out))
    lse = lse.clone(memory_format=torch.contiguous_format)  # one head's slice may be misaligned
    seed = q.new_empty(2, dtype=torch.long)  # only dropout reads it
    return aten._scaled_dot_product_cudnn_attention_backward(
        d_out, q, k, v, out, lse[..., None], seed[0], seed[1], None, None, None,
        q.shape[2], k.shape[2], 0.0, block.causal, scale=block.scale,
    )  # fmt: skip


def _long_documents(
    block: Block, left: int | None, q: Tensor, k: Tensor, v: Tensor
) -> tuple[list[_Place], Segments]:
    """Return the starts of long documents that go to cuDNN, and FlashAttention's segments.

    There, cuDNN's queries have no keys, and the rest of their document has all of its keys.
    """
    segments, places, cuts = segments_of(block), [], []
    for offset, length in segments.longest if left is None and block.causal else ():
        (row, first), taken = divmod(offset, q.shape[2]), length - length % _CUDNN_GRAIN
        place = (slice(row, row + 1), slice(None), slice(first, first + taken))
        if taken and _suits_cudnn(block, q[place], k[place], v[place]):
            places.append(place)
            cuts.append((offset + taken, offset))
    if not places:
        return places, segments
    # Filled on the device, since a copy from the host would wait for it.
    queries, keys = (
        torch.cat([offsets, *(offsets.new_full((1,), x) for x in added)]).sort().values
        for offsets, added in zip(segments[:2], zip(*cuts, strict=True), strict=True)
    )
    return places, segments._replace(query_offsets=queries, key_offsets=keys)


def _pairs(block: Block, segments: Segments, left: int | None) -> Tensor:
    """Count the query-key pairs that the block computes, in parts, with as many for each row."""
    keys = segments.key_offsets.diff().long()
    if _is_prefix(block):
        return band_pairs(segments.query_offsets.diff().long(), keys, True, left)
    if block.causal:  # a segment's queries are its keys, so a band counts as its last rows do
        return band_pairs(keys if left is None else keys.clamp(max=left + 1), keys, True, None)
    if left is None:
        return segments.query_offsets.diff() * keys
    widths = torch.arange(left + 1, left + 1 + segments.longest_query, device=keys.device)
    return widths.minimum(keys[1::3, None])  # all of a row's queries are in its middle segment


def _is_prefix(block: Block) -> bool:
    return block.causal and block.queries.q.shape[2] < block.keys.k.shape[2]


def _parts_for_cudnn(block: Block) -> list[tuple[Block, slice]]:
    """Split a block with a prefix in two, each with its columns, or return [] if cuDNN cannot.

    cuDNN's causal mask needs m = n.
    """
    if not _is_prefix(block) or block.segments is None or not block.segments.whole:
        return []
    queries, keys = block.queries._replace(doc=None), block.keys._replace(doc=None)
    m, n = queries.q.shape[2], keys.k.shape[2]
    if (block.window or n) < n:
        return []
    block = block._replace(queries=queries, window=None, segments=None)
    parts = [
        (block._replace(keys=cut(keys, columns), causal=causal), columns)
        for columns, causal in ((slice(n - m, n), True), (slice(n - m), False))
    ]
    return parts if all(_suits_cudnn(x, queries.q, *x.keys[:2]) for x, _ in parts) else []


def _is_empty(block: Block) -> bool:
    return block.segments is not None and not block.segments.longest_query


def _window(block: Block, left: int | None) -> dict[str, int]:
    if left is None:
        return {}
    return {"window_size_left": left, "window_size_right": 0 if block.causal else -1}


def _layout(segments: Segments) -> tuple[Tensor, Tensor, int, int]:
    # At a longest query of 1, FlashAttention takes every segment to have one query.
    return *segments[:2], max(segments.longest_query, 2), segments.longest_key


def _suits_cudnn(block: Block, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether to use cuDNN for the block. Before Hopper it is no faster than FlashAttention."""
    if backends.architecture(q.device) < 90 or _is_prefix(block):
        return False
    grouped = q.shape[1] != k.shape[1]
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, block.causal, grouped)
    return torch.backends.cuda.can_use_cudnn_attention(call)


def _packed(vectors: Tensor) -> Tensor:
    """[batch, heads, tokens, d] to [batch · tokens, heads, d]."""
    return vectors.transpose(1, 2).flatten(0, 1)


def _unpacked(vectors: Tensor, batch: int) -> Tensor:
    return vectors.unflatten(0, (batch, -1)).transpose(1, 2)
