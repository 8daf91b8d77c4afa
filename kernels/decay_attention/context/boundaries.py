"""Where a batch's documents lie, worked out once on the host for all layers.

Variable-length kernels need the number of documents and the longest one's length on the host.
Asking the device for them would stall it.
"""

import itertools
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import torch
from torch import Tensor

from .method import Method
from .method_table import METHODS

_LONGEST = 8  # documents whose places the host keeps; fixed, so that `sizes` has one shape


class Boundaries(NamedTuple):
    offsets: Tensor  # int32 [blocks, 2, most segments + 1]: of the queries, and of the keys
    sizes: Tensor  # on the CPU, a row a block: the number of offsets, and the rest of `Segments`

    @staticmethod
    def of(doc_ids: Tensor, rank: int, size: int, method: str = "ring") -> "Boundaries":
        """Find one rank's boundaries from the whole sequences' `doc_ids`, [batch, n] on the CPU."""
        rows, blocks = doc_ids.tolist(), []
        split = METHODS[method] if size > 1 else Method
        for chunks in split.blocks(len(rows[0]) // size, rank, size):
            causal = chunks[0][-1].stop == chunks[1][-1].stop
            sides = ([_taken(row, side) for row in rows] for side in chunks)
            blocks.append((_within if causal else _across)(*sides))

        most = max(len(queries) for queries, _ in blocks)
        offsets = [
            [list(itertools.accumulate(x + [0] * (most - len(x)), initial=0)) for x in lengths]
            for lengths in blocks
        ]
        sizes = [_sizes(queries, keys, len(rows)) for queries, keys in blocks]
        return Boundaries(
            torch.tensor(offsets, dtype=torch.int32, device="cpu"),
            torch.tensor(sizes, device="cpu"),
        )

    def to(self, device: torch.device | str) -> "Boundaries":
        return self._replace(offsets=self.offsets.to(device, non_blocking=True))


def _taken(row: list[int], chunks: list[range]) -> list[int]:
    return list(itertools.chain.from_iterable(row[x.start : x.stop] for x in chunks))


def _within(query_rows: list[list[int]], key_rows: list[list[int]]) -> tuple[list[int], list[int]]:
    """The lengths of a causal block's segments. Empty ones give all rows as many.

    If there are more keys than queries, a row starts with the keys that no query sees.
    """
    by_row = [[len(list(tokens)) for _, tokens in itertools.groupby(row)] for row in query_rows]
    most = max(map(len, by_row))
    query_lengths, key_lengths = [], []
    for lengths, queries, keys in zip(by_row, query_rows, key_rows, strict=True):
        first, *others = lengths + [0] * (most - len(lengths))
        earlier, before = len(keys) - len(queries), bisect_left(keys, queries[0])
        if earlier:
            query_lengths.append(0)
            key_lengths.append(before)
        query_lengths += [first, *others]
        key_lengths += [earlier - before + first, *others]
    return query_lengths, key_lengths


def _across(query_rows: list[list[int]], key_rows: list[list[int]]) -> tuple[list[int], list[int]]:
    """The lengths of the segments of a block whose keys all come before its queries.

    At most one document has tokens on both sides.
    A row's segments are the keys before that document, the document, and the queries after it.
    """
    query_lengths, key_lengths = [], []
    for queries, keys in zip(query_rows, key_rows, strict=True):
        shared, before = bisect_right(queries, keys[-1]), bisect_left(keys, queries[0])
        query_lengths += [0, shared, len(queries) - shared]
        key_lengths += [before, len(keys) - before, 0]
    return query_lengths, key_lengths


def _sizes(queries: list[int], keys: list[int], batch: int) -> list[int]:
    used = [(m, n) for m, n in zip(queries, keys, strict=True) if m or n]
    paired = [(m, n) for m, n in used if m and n]
    whole = len(paired) == len(used) == batch
    places = zip(itertools.accumulate(queries, initial=0), queries, strict=False)
    longest = [*sorted(places, key=lambda x: -x[1]), *[(0, 0)] * _LONGEST][:_LONGEST]
    sizes = [len(queries) + 1, max(queries) if paired else 0, max(keys), whole]
    return [*sizes, *itertools.chain(*longest)]
