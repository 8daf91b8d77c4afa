"""How the CPU backend computes a batch of tiles on the diagonal, with their logits written out.

A strip is some consecutive queries of a tile, with the keys from the first that one of them needs
to the last of their own. Strips are views, so a tile is gathered only once.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..block import Gradients, Partial
from .dense import Dense, Rows, Sums, dense_backward, dense_forward
from .tiles import STRIP, Tables, Tiles, gathered, take


def strips_forward(tables: Tables, tiles: Tiles) -> Partial:
    return Sums(*_stacked(map(dense_forward, _strips(tables, tiles)))).divided()


def strips_backward(tables: Tables, tiles: Tiles, upstream: Rows) -> Gradients:
    of_queries, of_keys = [], list[Any]()
    for (rows, keys), strip in zip(_spans(tiles), _strips(tables, tiles), strict=True):
        own = Rows._make(x if x is None else x[:, rows] for x in upstream)
        gradients = dense_backward(strip, own, tables.learned_clock)
        of_queries.append(gradients[:3])
        if not of_keys:  # the last strip's keys end where the tile's do
            of_keys = [_from_column_0(x, keys.start) for x in gradients[3:]]
            continue
        for total, part in zip(of_keys, gradients[3:], strict=True):
            if total is not None:
                total[:, keys].add_(part)
    return Gradients(*_stacked(of_queries), *of_keys)


def pairs_in_strips(tiles: Tiles) -> int:
    """How many pairs each of the tiles computes."""
    return sum((rows.stop - rows.start) * (keys.stop - keys.start) for rows, keys in _spans(tiles))


def _spans(tiles: Tiles) -> Iterator[tuple[slice, slice]]:
    """Yield each strip's rows and columns, last strip first."""
    for index, start in reversed(list(enumerate(tiles.starts))):
        end = min((index + 1) * STRIP, tiles.rows.shape[1])
        yield slice(index * STRIP, end), slice(start, end)


def _strips(tables: Tables, tiles: Tiles) -> Iterator[Dense]:
    """Yield the strips. A query has the clock and the document of its own key."""
    (q, k, v), columns = gathered(tables, tiles), tiles.columns
    doc, shown = take(tables.key_doc, columns), take(tables.key_mask, columns)
    doc = None if doc is None or doc[:, 0].equal(doc[:, -1]) else doc
    if (window := tables.window) is not None:
        position, earliest = take(window.position, columns), take(window.earliest, tiles.rows)
    if (decay := tables.decay) is not None:
        rate, exposure = take(decay.rate, tiles.rows), take(decay.exposure, columns)
        clock = take(decay.key_clock, columns)
        if not tables.learned_clock and (clock - clock[:, :1] == clock[0] - clock[0, 0]).all():
            clock = clock[:1]  # so that the distances are made once
    later = torch.ones(STRIP, STRIP, dtype=torch.bool, device=q.device).triu_(1)
    for rows, keys in _spans(tiles):
        height = rows.stop - rows.start
        hidden = later[:height, :height]
        if doc is not None or shown is not None or window is not None:
            hidden = pad(hidden, (rows.start - keys.start, 0))
        if doc is not None:
            hidden = hidden | (doc[:, rows, None] != doc[:, None, keys])
        if shown is not None:
            hidden = hidden | ~shown[:, None, keys]
        if window is not None:
            hidden = hidden | (position[:, None, keys] < earliest[:, rows, None])
        strip = Dense(q[:, rows], k[:, keys], v[:, keys], hidden)
        if decay is not None:
            elapsed = (clock[:, rows, None] - clock[:, None, keys]).to(q.dtype)
            exposed = None if exposure is None else exposure[:, None, keys]
            strip = strip._replace(rate=rate[:, rows, None], elapsed=elapsed, exposure=exposed)
        yield strip


def _from_column_0(x: Tensor | None, start: int) -> Tensor | None:
    return x if x is None or not start else pad(x, (0, 0) * (x.ndim - 2) + (start, 0))


def _stacked(strips: Iterable[Iterable[Any]]) -> list[Any]:
    """Join the strips' results, which come last first, field by field."""
    return [None if x[0] is None else torch.cat(x[::-1], 1) for x in zip(*strips, strict=True)]
