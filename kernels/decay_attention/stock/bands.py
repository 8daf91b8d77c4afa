"""Windows for the stock kernels, `flash` and `varlen`.

FlashAttention's window is a band. It counts tokens, and lines the last query of a segment up with
its last key: of m queries and n keys, query i sees the keys from i + n − m − left on. A ring's
blocks have gaps in their positions, so they are recut until the window is such a band. The few that
cannot be go to our own kernels.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import choose_backend, load_backend
from ..block import (
    Backend,
    Block,
    Gradients,
    Partial,
    Segments,
    Upstream,
    add_into,
    cut,
    merge_into,
)


class _Band(NamedTuple):
    block: Block
    left: int | None = None  # None: the window hides nothing
    rows: slice = slice(None)  # which of the queries `block` has kept
    strangers: Tensor | None = None  # [batch, 1, rows]: computed, but not in the keys' document


def banded_forward(
    kernel: Callable[[Block, int | None, torch.dtype], tuple[Partial, Tensor]],
    block: Block,
    running: Partial | None,
    dtype: torch.dtype,
) -> tuple[Partial, Tensor]:
    """`Backend.forward`, by a kernel that takes a band's block and `left`."""
    if (band := _band(block)) is None:
        return _fallback(block).forward(block, running, dtype)
    result, pairs = kernel(band.block, band.left, dtype)
    if running is None:
        return result, pairs
    if band.strangers is not None:
        result.lse.masked_fill_(band.strangers, -math.inf)
    merge_into(cut(running, band.rows), result)
    return running, pairs


def banded_backward(
    kernel: Callable[[Block, int | None, Upstream, torch.dtype], Gradients],
    block: Block,
    upstream: Upstream,
    totals: Gradients | None,
    dtype: torch.dtype,
) -> Gradients:
    """`Backend.backward`, by a kernel that takes a band's block and `left`."""
    if (band := _band(block)) is None:
        return _fallback(block).backward(block, upstream, totals, dtype)
    if totals is None:
        return kernel(band.block, band.left, upstream, dtype)
    upstream = cut(upstream, band.rows)
    if band.strangers is not None:
        upstream = upstream._replace(lse=torch.where(band.strangers, math.inf, upstream.lse))
    gradients = kernel(band.block, band.left, upstream, block.queries.q.dtype)  # the sum widens
    add_into(totals._replace(q=totals.q[:, :, band.rows]), gradients)
    return totals


def band_pairs(queries: Any, keys: Any, causal: bool, left: int | None) -> Any:
    """Count the pairs inside the band, from numbers of queries and keys, or tensors of them."""
    pairs = queries * keys - queries * (queries - 1) // 2 if causal else queries * keys
    if left is None:
        return pairs
    behind = (keys > left) * (keys - left - 1)  # the keys that the last query does not see
    rows = behind.minimum(queries) if isinstance(behind, Tensor) else min(behind, queries)
    return pairs - band_pairs(rows, behind, True, None)


def segments_of(block: Block) -> Segments:
    if block.segments is not None:
        return block.segments
    assert block.queries.doc is None
    m, n = block.queries.q.shape[2], block.keys.k.shape[2]
    queries = _whole_rows(block, m)
    return Segments(queries, queries if m == n else _whole_rows(block, n), m, n, True)


def _whole_rows(block: Block, length: int) -> Tensor:
    """Offsets of three segments a row, as `Boundaries` gives a hop, with all in the middle one."""
    q = block.queries.q
    edges = torch.arange(0, (len(q) + 1) * length, length, dtype=torch.int32, device=q.device)
    return edges[:, None].expand(-1, 3).flatten()[1:-1]


def _fallback(block: Block) -> Backend:
    return load_backend(choose_backend(block.queries.q, decay=False, packed=True))


def _band(block: Block) -> _Band | None:
    window, n = block.window, block.keys.k.shape[2]
    if window is None:
        return _Band(block)
    if block.chunks is None:
        return _Band(block, window - 1 if window < n else None)
    queries, keys = block.chunks
    if queries[-1][-1] - keys[0][0] < window:
        return _Band(block)
    if block.segments is None and block.queries.doc is not None:
        return None
    if block.causal:
        return _own_band(block, window, queries)
    return _hop_band(block, window - (queries[0][0] - keys[-1][-1]), queries, keys)


def _gap(chunks: list[range]) -> int:
    """The positions that are missing between a side's two chunks, if it has two."""
    return max(0, chunks[-1].start - chunks[0].stop)


def _own_band(block: Block, window: int, chunks: list[range]) -> _Band | None:
    chunk, left = len(chunks[0]), window - 1 - _gap(chunks)
    if not _gap(chunks) or left >= chunk - 1:  # shortened by the gap, it still spans a chunk
        return _Band(block, left)
    if left > 0:
        return None
    # It cannot cross the gap, so segments end there.
    segments = segments_of(block)
    offsets = torch.cat([segments.query_offsets, _middles(block)]).sort().values
    longest = min(segments.longest_query, chunk)
    segments = Segments(offsets, offsets, longest, longest, False)
    return _Band(block._replace(segments=segments), window - 1)


def _hop_band(block: Block, seen: int, queries: list[range], keys: list[range]) -> _Band | None:
    """The first query's window holds `seen` positions up to the last key; the next, one less."""
    chunk, gap = len(queries[0]), _gap(queries) or _gap(keys)
    if gap and seen > chunk + gap:
        return None
    m = min(seen, chunk if _gap(queries) else block.queries.q.shape[2])
    segments = segments_of(block)
    # One `left` serves all rows only if they have as many queries, so later documents' stay in.
    kept, strangers = cut(block.queries, slice(m)), None
    if kept.doc is not None and block.keys.doc is not None and not segments.whole:
        strangers = (kept.doc != block.keys.doc[:, -1:])[:, None]
    # The band's open right side becomes as wide as the longest key, and must span the queries.
    longest_key = max(m, block.keys.k.shape[2])
    segments = Segments(_whole_rows(block, m), segments.key_offsets, m, longest_key, False)
    return _Band(block._replace(queries=kept, segments=segments), seen - m, slice(m), strangers)


def _middles(block: Block) -> Tensor:
    """The offset of each row's late chunk of keys."""
    (batch, _, n, _), device = block.keys.k.shape, block.keys.k.device
    return torch.arange(n // 2, batch * n, n, dtype=torch.int32, device=device)
