"""The CPU backend: run the schedule's tiles and add up their results, in float32 or better."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..block import Block, Gradients, Partial, Upstream, add_into, merge, merge_into, working_dtype
from .dense import Rows, zero_gradients
from .schedule import diagonal_tiles, is_short, other_tiles
from .strips import pairs_in_strips, strips_backward, strips_forward
from .tiles import (
    Tables,
    Tiles,
    flattened,
    fused_forward,
    rectangles_backward,
    rectangles_forward,
    take,
)

fused_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

_BATCHES_AHEAD = 8  # for each thread, so that none waits while another finishes a slow batch


def forward(block: Block, running: Partial | None, dtype: torch.dtype) -> tuple[Partial, Tensor]:
    block, shape = _without_idle_window(block), block.queries.q.shape
    if _is_plain(block):
        out, lse = fused_forward(*_widened(block), 0.0, block.causal, scale=block.scale)
        m, n = shape[2], block.keys.k.shape[2]
        pairs = torch.full(shape[:2], m * (m + 1) // 2 if block.causal else m * n)
        return merge_into(running, Partial(out, lse, None)), pairs
    result, pairs = _tiled_forward(block, None if running is None else running.lse)
    return merge_into(running, result), pairs


def backward(
    block: Block, upstream: Upstream, totals: Gradients | None, dtype: torch.dtype
) -> Gradients:
    block = _without_idle_window(block)
    if _is_plain(block):
        q, k, v = _widened(block)
        d_out, out = (x.to(q.dtype).contiguous() for x in (upstream.d_out, upstream.out))
        dq, dk, dv = fused_backward(
            d_out, q, k, v, out, upstream.lse, 0.0, block.causal, scale=block.scale
        )
        return add_into(totals, Gradients(dq, None, None, dk, dv, None, None))
    return add_into(totals, _tiled_backward(block, upstream))


def _tiled_forward(block: Block, floor: Tensor | None) -> tuple[Partial, Tensor]:
    shape, tables = block.queries.q.shape, Tables(block)
    spare = len(tables.q)  # one more row, for the results of repeated rows
    out = tables.q.new_zeros(spare + 1, tables.d, dtype=tables.dtype)
    lse = out.new_full((spare + 1,), -math.inf)
    totals = Partial(out, lse, None if tables.decay is None else torch.zeros_like(lse))
    pairs = torch.zeros(tables.heads, dtype=torch.long, device=out.device)

    def add(batches: Iterable[Tiles]) -> None:
        for tiles, result in _computed(partial(tiles_forward, tables), batches, tables):
            rows = tiles.rows
            if tiles.pivot is not None:  # the diagonal comes first, and has nothing to merge with
                result = merge(Partial._make(take(x, rows) for x in totals), result)
            if tiles.repeated_rows is not None:
                rows = rows.masked_fill(tiles.repeated_rows, spare)
            for total, part in zip(totals, result, strict=True):
                if total is not None and part is not None:
                    total.index_copy_(0, rows.flatten(), part.flatten(0, 1))
            computed = (rows < spare).sum(1) * tiles.columns.shape[1]
            if tiles.pivot is None:
                computed.fill_(pairs_in_strips(tiles))
            pairs.index_add_(0, tiles.rows[:, 0] // tables.m, computed)

    add(diagonal_tiles(block, tables))
    floor = lse.clone() if floor is None else floor.flatten().maximum(lse[:spare])
    add(other_tiles(block, tables, floor))
    shaped = (None if x is None else x[:spare].unflatten(0, shape[:3]) for x in totals)
    return Partial._make(shaped), pairs.view(shape[:2])


def _tiled_backward(block: Block, upstream: Upstream) -> Gradients:
    tables = Tables(block)
    of_rows = (upstream.d_out, upstream.delta, upstream.lse, upstream.distance)
    rows = Rows._make(None if x is None else flattened(x) for x in of_rows)
    totals = zero_gradients(block)
    batches = chain(diagonal_tiles(block, tables, rows.lse), other_tiles(block, tables, rows.lse))
    work = partial(tiles_backward, tables, upstream=rows)
    for tiles, parts in _computed(work, batches, tables):
        places = 3 * [tiles.rows] + 3 * [tables.shared(tiles.columns)] + [tiles.columns]
        for total, place, part in zip(totals, places, parts, strict=True):
            if total is not None and part is not None:
                # A strided source takes index_add_ several times longer.
                flattened(total).index_add_(0, place.flatten(), part.contiguous().flatten(0, 1))
    totals.q.mul_(block.scale)
    return totals


def tiles_forward(tables: Tables, tiles: Tiles) -> Partial:
    """Attention within each tile."""
    return (strips_forward if tiles.pivot is None else rectangles_forward)(tables, tiles)


def tiles_backward(tables: Tables, tiles: Tiles, upstream: Rows) -> Gradients:
    """Each tile's share of the gradients. q's is that of the scaled q."""
    rows = Rows._make(take(x, tiles.rows) for x in upstream)
    rows = rows._replace(d_out=rows.d_out.to(tables.dtype))
    return (strips_backward if tiles.pivot is None else rectangles_backward)(tables, tiles, rows)


def _without_idle_window(block: Block) -> Block:
    """Drop the block's window if it hides no key, so that it costs no mask."""
    queries, keys = block.queries.position, block.keys.position
    if block.window is None or queries is None or keys is None:
        return block
    return (
        block
        if (queries[:, -1] - keys[:, 0]).max() >= block.window
        else block._replace(window=None)
    )


def _is_plain(block: Block) -> bool:
    """Whether one call of the fused kernel does it all."""
    queries, keys = block.queries, block.keys
    if queries.rate is not None or keys.mask is not None or not queries.q.is_cpu:
        return False
    if block.window is not None or (block.causal and queries.q.shape[2] != keys.k.shape[2]):
        return False
    if queries.doc is None or keys.doc is None:
        return True
    return bool((queries.doc[:, -1] == keys.doc[:, 0]).all())


def _widened(block: Block) -> list[Tensor]:
    tensors = (block.queries.q, block.keys.k, block.keys.v)
    return [x.to(working_dtype(x)).contiguous() for x in tensors]


def _computed(
    function: Callable[[Tiles], Any], batches: Iterable[Tiles], tables: Tables
) -> Iterator[tuple[Tiles, Any]]:
    """Yield each batch and `function(batch)`, in order, while torch's threads work ahead.

    A batch is a hundred small operations. Shared among threads, each would end in a barrier, so a
    thread takes a whole batch. Since the order is fixed, sums have the same bits on every run.
    """
    threads, function = torch.get_num_threads(), torch.inference_mode()(function)
    is_worthwhile = threads > 1 and tables.q.is_cpu and not is_short(tables)  # they start slowly
    # Only under OpenMP does each thread have a thread count of its own.
    if not is_worthwhile or "backend: OpenMP" not in torch.__config__.parallel_info():
        yield from ((tiles, function(tiles)) for tiles in batches)
        return
    pending: deque[Future[tuple[Tiles, Any]]] = deque()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            for tiles in batches:
                pending.append(pool.submit(lambda x: (x, function(x)), tiles))
                if len(pending) > _BATCHES_AHEAD * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    finally:
        torch.set_num_threads(threads)
