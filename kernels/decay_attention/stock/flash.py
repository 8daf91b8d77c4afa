"""The flash-attn backend, for blocks with no decay and no padding.

It calls the functions under flash-attn's autograd wrappers, because a ring hop must hand the whole
row's log-sum-exp to the backward pass. Their signatures are the same from 2.7.0 to 2.8.3.
"""

import math
from typing import Any

import torch
from flash_attn import flash_attn_interface as flash
from torch import Tensor
from torch.nn.functional import pad

from ..block import Block, Gradients, Partial, Upstream
from ..triton import backend as triton_backend
from .bands import band_pairs, banded_backward, banded_forward

# flash-attn needs the number of documents on the host, and counting them would stall the device.
# So it always gets this many from each row, some empty, and Triton computes any after them.
DOCUMENTS = 64


def forward(block: Block, running: Partial | None, dtype: torch.dtype) -> tuple[Partial, Tensor]:
    return banded_forward(_forward, block, running, dtype)


def backward(
    block: Block, upstream: Upstream, totals: Gradients | None, dtype: torch.dtype
) -> Gradients:
    return banded_backward(_backward, block, upstream, totals, dtype)


def _forward(block: Block, left: int | None, dtype: torch.dtype) -> tuple[Partial, Tensor]:
    q, k, v = (x.transpose(1, 2) for x in (block.queries.q, block.keys.k, block.keys.v))
    (batch, m, heads, _), n = q.shape, k.shape[1]
    options = _options(block, left) | {"return_softmax": False}
    rest = None
    if block.queries.doc is None and block.segments is None:
        out, lse, *_ = flash._flash_attn_forward(q, k, v, **options)
        pairs = torch.full((batch,), band_pairs(m, n, block.causal, left), device=q.device)
    else:
        segments, rest = _segments(block)
        packed = (x.flatten(0, 1) for x in (q, k, v))
        out, lse, *_ = flash._flash_attn_varlen_forward(*packed, **segments, **options)
        out, lse = out.unflatten(0, (batch, m)), lse.unflatten(1, (batch, m)).transpose(0, 1)
        rows, columns = (segments[name].diff().long() for name in ("cu_seqlens_q", "cu_seqlens_k"))
        pairs = band_pairs(rows, columns, block.causal, left).clamp(min=0).view(batch, -1).sum(1)

    out, pairs = out.transpose(1, 2).to(dtype), pairs[:, None].expand(-1, heads)
    lse = lse.masked_fill(lse == math.inf, -math.inf)  # flash-attn marks an empty row with +inf
    if rest is not None:
        more, more_pairs = triton_backend.forward(rest, None, dtype)
        out, lse, pairs = out + more.out, lse.maximum(more.lse), pairs + more_pairs
    return Partial(out, lse, None), pairs


def _backward(block: Block, left: int | None, upstream: Upstream, dtype: torch.dtype) -> Gradients:
    vectors = (upstream.d_out, block.queries.q, block.keys.k, block.keys.v, upstream.out)
    operands = [x.transpose(1, 2) for x in vectors]
    results = [x.new_empty(x.shape) for x in operands[1:4]]
    rest = None
    if block.queries.doc is None and block.segments is None:
        lse = upstream.lse.contiguous()
        flash._flash_attn_backward(
            *operands, lse, *results, **_options(block, left), deterministic=True
        )
    else:
        segments, rest = _segments(block)
        flash._flash_attn_varlen_backward(
            *(x.flatten(0, 1) for x in operands),
            upstream.lse.transpose(0, 1).flatten(1).contiguous(),
            *(x.flatten(0, 1) for x in results),
            **segments,
            **_options(block, left),
            # Its deterministic mode would give a whole document to one program per head.
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )

    dq, dk, dv = (x.transpose(1, 2).to(dtype) for x in results)
    gradients = Gradients(dq, None, None, dk, dv, None, None)
    if rest is not None:
        triton_backend.backward(rest, upstream, gradients, dtype)
    return gradients


def _options(block: Block, left: int | None) -> dict[str, Any]:
    return {
        "dropout_p": 0.0,
        "softmax_scale": block.scale,
        "causal": block.causal,  # aligned at the last key, as ours is
        "window_size_left": -1 if left is None else left,
        "window_size_right": -1,  # `causal` makes it 0
        "softcap": 0.0,
        "alibi_slopes": None,
    }


def _segments(block: Block) -> tuple[dict[str, Any], Block | None]:
    """Return flash-attn's description of the documents, and the block of those left to Triton.

    A row's segments are: keys before the first query's document; the documents; the keys left
    over; the queries left over. Where one side of a segment is empty, the other gets zeros.
    """
    if block.segments is not None:
        return _described(*block.segments[:4]), None
    assert block.queries.doc is not None and block.keys.doc is not None
    query_doc, key_doc = block.queries.doc.contiguous(), block.keys.doc.contiguous()
    (batch, m), n, device = query_doc.shape, key_doc.shape[1], key_doc.device
    # When all the keys come first, only the first query's document can have any.
    count = min(m, DOCUMENTS) if block.causal else 1
    ordinal = pad((query_doc.diff() != 0).cumsum(1), (1, 0))
    wanted = torch.arange(count, device=device).repeat(batch, 1)
    query_stops = torch.searchsorted(ordinal, wanted, right=True)
    docs = query_doc.gather(1, query_stops - 1)
    key_start = torch.searchsorted(key_doc, docs[:, :1].contiguous())
    key_stops = torch.searchsorted(key_doc, docs, right=True)

    def cumulative(stops: list[Tensor], length: int) -> Tensor:
        within = torch.cat(stops, 1)
        within = pad(within, (0, count + 3 - within.shape[1]), value=length)
        offsets = length * torch.arange(batch, device=device)[:, None]
        return pad((within + offsets).flatten(), (1, 0)).int()

    query_offsets = cumulative([0 * key_start, query_stops, query_stops[:, -1:]], m)
    segments = _described(query_offsets, cumulative([key_start, key_stops], n), m, n)
    if not block.causal or m <= DOCUMENTS:
        return segments, None
    # The queries already served move to an odd-numbered document, which has no keys.
    queries = block.queries._replace(doc=2 * query_doc + (ordinal < count))
    return segments, block._replace(queries=queries, keys=block.keys._replace(doc=2 * key_doc))


def _described(query_offsets: Tensor, key_offsets: Tensor, m: int, n: int) -> dict[str, Any]:
    return {
        "cu_seqlens_q": query_offsets,
        "cu_seqlens_k": key_offsets,
        "max_seqlen_q": max(m, 2),  # at 1, flash-attn takes every segment to have one query
        "max_seqlen_k": n,
    }
