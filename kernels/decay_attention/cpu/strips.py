"""How the CPU backend computes a short causal block with no cached keys.

A strip is 64 consecutive queries, with every key from the first that one of them reaches. That
prunes less than a sorted schedule, but a strip is a view: nothing is gathered or merged.

Threads share an operation's arithmetic but not its dispatch, so each strip takes as few operations
as it can, and runs in inference mode, where views are cheaper. Results are allocated outside that
mode, since autograd saves them.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..block import Block, Gradients, Partial, Upstream, is_learned, norms, reach, working_dtype
from .dense import Dense, Rows, Sums, dense_backward, dense_forward, narrowed_clock, zero_gradients

_HEIGHT = 64
_GRAIN = 16  # keys are skipped this many at a time, so that rows fill whole vector registers
_PAIRS_PER_THREAD = 1 << 18  # in one operation: fewer cost time in Python, and more miss the cache


class _Part(NamedTuple):
    """Indices of the heads that are computed together, and so share their strips' widths."""

    queries: tuple[slice, slice]  # of [batch, heads, ...]
    keys: tuple[slice, slice]  # of [batch, kv_heads, ...]


class _Tables:
    """A part's tensors, copied to [batch × query heads, tokens, ...]. q is already scaled."""

    def __init__(self, block: Block, part: _Part) -> None:
        queries, keys, batch = block.queries, block.keys, part.queries[0]
        self.heads, self.n = queries.q[part.queries].shape[1:3]
        self.dtype, self.block = working_dtype(queries.q), block
        self.q = self.table(queries.q, part.queries).to(self.dtype) * block.scale
        self.k, self.v = (self.table(x, part.keys).to(self.dtype) for x in (keys.k, keys.v))
        self.rate = self.table(queries.rate, part.queries)
        self.exposure = self.table(keys.exposure, part.keys)
        self.mask, self.doc = (_shared(self.table(x, (batch, None))) for x in (keys.mask, keys.doc))
        if self.doc is not None and self.doc[:, 0].equal(self.doc[:, -1]):
            self.doc = None
        self.window, self.position = block.window, None
        if block.window is not None:
            self.position = _shared(self.table(keys.position, (batch, None)))
        self.learned_clock = is_learned(keys.clock)
        if self.learned_clock:
            self.clock = self.table(keys.clock, part.queries)
        else:
            self.clock = narrowed_clock(_shared(self.table(keys.clock, batch)), self.dtype)

    def table(self, x: Tensor | None, index: Any) -> Any:
        if x is None:
            return None
        x = x[index].unsqueeze(2)
        repeated = x.expand(-1, -1, self.heads // x.shape[1], *x.shape[3:])
        return repeated.flatten(0, 2).contiguous()


def strips_forward(block: Block) -> tuple[Partial, Tensor]:
    q, rate = block.queries.q, block.queries.rate
    out = q.new_empty(q.shape, dtype=working_dtype(q))
    lse = out.new_empty(q.shape[:3])
    totals = Partial(out, lse, None if rate is None else torch.empty_like(lse))
    pairs = torch.zeros(q.shape[:2], dtype=torch.long)
    with torch.inference_mode():
        for part in _parts(block):
            tables = _Tables(block, part)
            spans = _spans(tables, _own_logits(tables))
            sums = Sums(*_stacked(map(dense_forward, _strips(tables, spans))))
            _store(totals, 3 * [part.queries], sums.divided())
            pairs[part.queries] = sum(_height(span) * (span.stop - span.start) for span in spans)
    return totals, pairs


def strips_backward(block: Block, upstream: Upstream) -> Gradients:
    totals = zero_gradients(block)
    with torch.inference_mode():
        for part in _parts(block):
            tables = _Tables(block, part)
            d_out = tables.table(upstream.d_out, part.queries).to(tables.dtype)
            out, lse, distance = (
                tables.table(x, part.queries)
                for x in (upstream.out, upstream.lse, upstream.distance)
            )
            sums = _part_backward(tables, Rows(d_out, (d_out * out).sum(-1), lse, distance))
            sums.q.mul_(block.scale)
            _store(totals, 3 * [part.queries] + 3 * [part.keys] + [part.queries], sums)
    return totals


def _part_backward(tables: _Tables, upstream: Rows) -> Gradients:
    clock = tables.clock if tables.learned_clock else None
    of_keys: list[Any] = [
        None if x is None else torch.zeros_like(x, dtype=tables.dtype)
        for x in (tables.k, tables.v, tables.exposure, clock)
    ]
    of_queries = []
    spans = _spans(tables, upstream.lse)
    rows = map(Rows, *map(_by_strip, upstream))
    for span, strip, own in zip(spans, _strips(tables, spans), rows, strict=True):
        gradients = dense_backward(strip, own, tables.learned_clock)
        of_queries.append(gradients[:3])
        for total, piece in zip(of_keys, gradients[3:], strict=True):
            if total is not None:
                total[:, span].add_(piece)
    return Gradients(*_stacked(of_queries), *of_keys)


def _parts(block: Block) -> Iterator[_Part]:
    """Split the block's rows and heads into parts that are computed one at a time.

    A head's rates are alike in every sequence, so a part takes the whole batch if it can.
    """
    batch, kv_heads, n, _ = block.keys.k.shape
    group = block.queries.q.shape[1] // kv_heads
    room = max(1, _PAIRS_PER_THREAD * torch.get_num_threads() // (group * min(n, _HEIGHT) * n))
    step = max(1, room // batch)
    for row in range(0, batch, room):
        rows = slice(row, row + room)
        for head in range(0, kv_heads, step):
            heads = slice(group * head, group * (head + step))
            yield _Part((rows, heads), (rows, slice(head, head + step)))


def _shared(table: Tensor | None) -> Any:
    """Keep one row if all are the same, so that what is made from it is made once."""
    return table[:1] if table is not None and (table == table[:1]).all() else table


def _store(totals: Iterable[Any], places: list[Any], tables: Iterable[Any]) -> None:
    """Undo `_Tables.table`, adding up the query heads that share a key/value head."""
    for total, place, table in zip(totals, places, tables, strict=True):
        if total is not None:
            target = total[place]
            grouped = table.view(*target.shape[:2], -1, *target.shape[2:])
            target.copy_(grouped[:, :, 0] if grouped.shape[2] == 1 else grouped.sum(2))


def _by_strip(table: Tensor | None) -> Iterable[Any]:
    return repeat(None) if table is None else table.split(_HEIGHT, 1)


def _stacked(strips: Iterable[Iterable[Any]]) -> list[Any]:
    """Undo `_by_strip` for each field."""
    return [None if x[0] is None else torch.cat(x, 1) for x in zip(*strips, strict=True)]


def _own_logits(tables: _Tables) -> Tensor:
    """Each query's logit for its own key, which bounds its log-sum-exp from below."""
    logits = (tables.q * tables.k).sum(-1)
    return logits if tables.mask is None else logits.masked_fill_(~tables.mask, -math.inf)


def _spans(tables: _Tables, floor: Tensor) -> list[slice]:
    """Each strip's keys, which end with its own. A grain is skipped if its last key can be."""
    n, tops = tables.n, range(0, tables.n, _HEIGHT)
    lasts = slice(_GRAIN - 1, None, _GRAIN)
    skipped = torch.zeros(len(floor), len(tops), n // _GRAIN, dtype=torch.bool)
    if tables.doc is not None:
        skipped |= tables.doc[:, None, lasts] < tables.doc[:, ::_HEIGHT, None]
    if tables.position is not None:
        back = tables.position[:, ::_HEIGHT, None] - tables.position[:, None, lasts]
        skipped |= back >= tables.window
    if tables.rate is not None:
        horizon = tables.clock.double() - _reach_on_the_clock(tables, floor)
        horizon = pad(horizon, (0, -n % _HEIGHT), value=math.inf).unflatten(1, (-1, _HEIGHT))
        skipped |= tables.clock[:, None, lasts] < horizon.amin(2, keepdim=True)
    starts = (_GRAIN * skipped.sum(2).amin(0)).tolist()
    return [
        slice(min(start, top), min(top + _HEIGHT, n))
        for top, start in zip(tops, starts, strict=True)
    ]


def _height(span: slice) -> int:
    return span.stop % _HEIGHT or _HEIGHT


def _reach_on_the_clock(tables: _Tables, floor: Tensor) -> Tensor:
    """The clock_i − clock_j beyond which even the least exposed key is out of a query's reach."""
    lengths, rate = norms(tables.k), tables.rate
    if tables.mask is not None:
        lengths.masked_fill_(~tables.mask, 0)
    if tables.exposure is not None:
        rate = rate * tables.exposure.amin(1, keepdim=True)
    return reach(tables.block, norms(tables.q) * lengths.amax(1, keepdim=True), floor, rate)


def _strips(tables: _Tables, spans: list[slice]) -> Iterator[Dense]:
    later = torch.ones(_HEIGHT, _HEIGHT, dtype=torch.bool).triu_(1)
    of_queries = (tables.rate, tables.clock, tables.doc, tables.position)
    columns = (None if x is None else x[..., None] for x in of_queries)
    by_strip = map(_by_strip, (tables.q, *columns))
    for span, q, rate, clock, doc, position in zip(spans, *by_strip, strict=False):
        height = _height(span)
        hidden = later if height == _HEIGHT else later[:height, :height]
        if doc is not None or tables.mask is not None or position is not None:
            hidden = pad(hidden, (span.stop - span.start - height, 0))
        if doc is not None:
            hidden = hidden | (doc != tables.doc[:, None, span])
        if tables.mask is not None:
            hidden = hidden | ~tables.mask[:, None, span]
        if tables.position is not None:
            hidden = hidden | (position - tables.window >= tables.position[:, None, span])
        elapsed = None if clock is None else (clock - tables.clock[:, None, span]).to(q.dtype)
        exposure = None if tables.exposure is None else tables.exposure[:, None, span]
        yield Dense(q, tables.k[:, span], tables.v[:, span], hidden, rate, elapsed, exposure)
