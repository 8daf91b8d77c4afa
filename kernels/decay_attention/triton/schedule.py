"""Which tiles the Triton kernels visit. Built on the device; no shape depends on a value.

Queries are grouped by reach and keys by exposure, each class in sequence order and starting on a
tile boundary. A tile then needs one run of tiles from each class of the other side.
"""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..block import Block, Upstream, is_learned
from . import schedule_kernels as kernels
from . import tables
from .tables import scalars, vectors
from .tuning import Launch

# The first class of queries reaches this many keys, and each next one √2 times as many. A block
# with no more keys than this is not grouped: a class's tiles would be spread too thinly.
SHORTEST_CLASS = 1024
# The same for a causal block with exposures, whose diagonal would be spread out on both sides.
SHORTEST_EXPOSED = 4096
_KEY_CLASSES = 8
# With no stated limit, ptxas spills a few registers to fit more programs on a multiprocessor.
_OPTIONS = {"num_warps": 8, "maxnreg": 255}


class Order(NamedTuple):
    """Where one side's tokens sit. With one class, each is in the slot of its own number."""

    slots: int
    classes: int = 1
    token: Tensor | None = None  # [batch, heads, slots], −1 in an unused slot
    bounds: Tensor | None = None  # [batch, heads, classes, 2]: a class's first slot, and its end


class Side(NamedTuple):
    """The queries or the keys of a block, with the tables that tables.py describes."""

    order: Order
    indices: Tensor
    scalars: Tensor
    summary: Tensor
    streamed: tuple[Tensor, ...]  # in slot order: k and v, or in a backward pass q and d_out


class Runs(NamedTuple):
    tiles: Tensor  # [batch, heads, own tiles, the other side's classes, 4]: see `runs_kernel`
    pairs: Tensor  # [batch, heads, own tiles]


class Schedule:
    """Both sides of a block in slot order, and the runs of tiles that pair them."""

    def __init__(self, block: Block, floor: Tensor | None, upstream: Upstream | None) -> None:
        """Sort the block's queries and keys into their slots.

        `floor` bounds each row's log-sum-exp from below; a causal block needs none.
        `upstream` makes it a schedule for the backward pass.
        """
        self.block = block
        queries, keys = block.queries, block.keys
        self.batch, self.heads, self.m, self.d = queries.q.shape
        self.n, self.group = keys.k.shape[2], self.heads // keys.k.shape[1]
        self.offset = self.n - self.m if block.causal else self.n  # query i is key i + offset
        prunes = queries.rate is not None and block.cutoff < math.inf
        self.prunes = prunes and (block.causal or floor is not None)

        query_classes = key_classes = 1
        self.undecayed = -1  # the class of the queries whose rate is 0, if they have their own
        both_sides = block.causal and keys.exposure is not None
        shortest = SHORTEST_EXPOSED if both_sides else SHORTEST_CLASS
        if self.prunes and self.n > shortest and self.m > tables.GRAIN.value:
            query_classes = 1 + math.ceil(2 * math.log2(self.n / SHORTEST_CLASS))
            key_classes = 1 if keys.exposure is None else _KEY_CLASSES
            if _counts_tokens(block):
                self.undecayed, query_classes = query_classes, query_classes + 1
        self.ceiling: Tensor | None = None
        self.reach: Tensor | None = None
        query_class = key_class = None
        if self.prunes or upstream is None:
            query_class, key_class = self._measure(floor, query_classes, key_classes)
        self.queries = self._queries(_sort(query_class, self.m, query_classes), upstream)
        self.keys = self._keys(_sort(key_class, self.n, key_classes))

    def key_runs(self, launch: Launch) -> Runs:
        """The keys that each tile of queries visits."""
        return self._runs(self.queries, self.keys, launch)

    def query_runs(self, launch: Launch) -> Runs:
        """The queries that each tile of keys visits."""
        return self._runs(self.keys, self.queries, launch)

    def _measure(
        self, floor: Tensor | None, query_classes: int, key_classes: int
    ) -> tuple[Tensor | None, Tensor | None]:
        """Set the queries' ceiling and reach, and return both sides' classes."""
        block, queries, keys = self.block, self.block.queries, self.block.keys
        kv_heads, count = keys.k.shape[1], _chunks(self.n)
        chunks = keys.k.new_empty(self.batch, kv_heads, count, 2, dtype=torch.float32)
        query_class, key_class = (
            x.new_empty(x.shape[:3], dtype=torch.uint8) if classes > 1 else None
            for x, classes in ((queries.q, query_classes), (keys.k, key_classes))
        )
        self.ceiling = self._table(torch.float32, self.m)
        self.reach = torch.empty_like(self.ceiling) if self.prunes else None
        kernels.measure_keys_kernel[count, kv_heads, self.batch](
            vectors(keys.k), scalars(keys.exposure), scalars(keys.mask), chunks, key_class,
            self.n, key_classes, self.d, **_OPTIONS,
        )  # fmt: skip
        kernels.measure_queries_kernel[self._grid(self.m)](
            vectors(queries.q), vectors(keys.k),
            *map(scalars, (queries.rate, queries.clock, keys.clock, keys.mask, floor)),
            chunks, self.ceiling, self.reach, query_class,
            block.scale, block.cutoff, block.tail, self.m, self.n, self.offset,
            self.group, query_classes, self.undecayed, SHORTEST_CLASS, count, block.window,
            self.d, keys.exposure is not None, block.causal, **_OPTIONS,
        )  # fmt: skip
        return query_class, key_class

    def _queries(self, order: Order, upstream: Upstream | None) -> Side:
        queries, keys = self.block.queries, self.block.keys
        d_out, out, lse, distance = upstream or [None] * 4
        side = self._side(order, tables.QUERY_SCALARS, () if d_out is None else (queries.q, d_out))
        kernels.query_tables_kernel[self._grid(order.slots)](
            *map(vectors, (queries.q, d_out, out)),
            *map(scalars, (queries.rate, queries.clock, keys.clock, queries.doc, keys.doc)),
            *map(scalars, (queries.position, keys.position, lse, distance)),
            self.ceiling, self.reach, order.token, side.indices, side.scalars, side.summary,
            *map(vectors, side.streamed or (None, None)),
            self.m, self.n, self.offset, self.block.window, self.n.bit_length(), self.d, **_OPTIONS,
        )  # fmt: skip
        return side

    def _keys(self, order: Order) -> Side:
        queries, keys = self.block.queries, self.block.keys
        side = self._side(order, tables.KEY_SCALARS, (keys.k, keys.v))
        kernels.key_tables_kernel[self._grid(order.slots)](
            vectors(keys.k), vectors(keys.v),
            *map(scalars, (keys.exposure, keys.clock, queries.doc, keys.doc, keys.mask)),
            scalars(queries.position), scalars(keys.position),
            order.token, side.indices, side.scalars, side.summary, *map(vectors, side.streamed),
            self.m, self.n, self.offset, self.block.window, self.m.bit_length(), self.group,
            self.d, **_OPTIONS,
        )  # fmt: skip
        return side

    def _side(self, order: Order, fields: int, streamed: tuple[Tensor, ...]) -> Side:
        """Room for a side's tables."""
        if order.token is not None:
            streamed = tuple(x.new_empty(*x.shape[:2], order.slots, self.d) for x in streamed)
        return Side(
            order,
            self._table(torch.int32, tables.INDICES, order.slots),
            self._table(torch.float32, fields, order.slots),
            self._table(torch.float64, tables.SUMMARIES, order.slots // tables.STRIP.value),
            streamed,
        )

    def _runs(self, own: Side, other: Side, launch: Launch) -> Runs:
        count, classes = own.order.slots // launch.own, other.order.classes
        runs = Runs(self._table(torch.int32, count, classes, 4), self._table(torch.int64, count))
        kernels.runs_kernel[triton.cdiv(count, kernels.OWN_TILES.value), self.heads, self.batch](
            own.summary, other.summary, other.order.bounds, *runs,
            own.order.slots, other.order.slots, self.group if other is self.keys else 1, classes,
            launch.own, launch.other, self.prunes, own is self.queries, **_OPTIONS,
        )  # fmt: skip
        return runs

    def _table(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.block.queries.q.new_empty(self.batch, self.heads, *map(int, shape), dtype=dtype)

    def _grid(self, tokens: int) -> tuple[int, int, int]:
        return _chunks(tokens), self.heads, self.batch


def _counts_tokens(block: Block) -> bool:
    """Whether distance falls by 1 from key to key in an unmasked tile, as the lean loops need.

    A window is left out too: it bounds the work of a rate of 0, so a class would not repay itself.
    """
    if block.keys.exposure is not None or is_learned(block.keys.clock) or block.window is not None:
        return False
    return block.chunks is None or len(block.chunks[1][0]) % tables.GRAIN.value == 0


def _chunks(tokens: int) -> int:
    return triton.cdiv(tokens, kernels.CHUNK.value)


def _sort(member: Tensor | None, tokens: int, classes: int) -> Order:
    if member is None:
        return Order(_chunks(tokens) * kernels.CHUNK.value)
    (batch, heads, _), grain = member.shape, tables.GRAIN.value
    slots = _chunks((tokens // grain + classes) * grain) * kernels.CHUNK.value
    token = member.new_empty(batch, heads, slots, dtype=torch.int32)
    bounds = token.new_empty(batch, heads, classes, 2)
    kernels.sort_kernel[classes, heads, batch](member, token, bounds, tokens, slots)
    return Order(slots, classes, token, bounds)
