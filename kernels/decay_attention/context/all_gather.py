"""All-gather: every rank gets all the keys, and each of its two chunks is the end of a prefix.

The backward pass gathers them again, so whole keys exist for only one layer at a time.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..block import (
    Block,
    Chunks,
    Gradients,
    Keys,
    Partial,
    Upstream,
    cut,
    cut_gradients,
    is_learned,
    working_dtype,
)
from .messages import contents, empty_message, packed
from .method import Method
from .zigzag import chunks_of, deal_shards, join_shards

# torch 2.13 warns of the older names, and 2.11 lacks the newer.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class AllGather(Method):
    @staticmethod
    def blocks(length: int, rank: int, size: int) -> list[Chunks]:
        return [([chunk], [range(chunk.stop)]) for chunk in chunks_of(length, rank, size)]

    def forward(self, own: Block, *_: object) -> tuple[Partial, Tensor]:
        (early, pairs), (late, more) = (
            self.backend.forward(x, None, own.queries.q.dtype) for x, _ in self._prefixes(own)
        )
        joined: list[Any] = [
            None if x is None or y is None else torch.cat([x, y], 2)
            for x, y in zip(early, late, strict=True)
        ]
        return Partial(*joined), pairs + more

    def backward(self, own: Block, upstream: Upstream, *_: object) -> Gradients:
        total, group = self._unreduced_gradients(own, upstream), self.group
        dtype, shards = total.k.dtype, cut(total, slice(own.keys.k.shape[2]))[3:]
        message, summed = empty_message(shards, group.size()), empty_message(shards)
        for places, whole in zip(contents(message, shards), total[3:], strict=True):
            if whole is not None:
                deal_shards(whole, places)
        _reduce_scatter(summed.view(dtype), message.flatten().view(dtype), group=group)
        # Copied, since an operator's results may not share memory.
        of_keys = [None if x is None else x.clone() for x in contents(summed, shards)]
        return Gradients._make([*total[:3], *of_keys])

    def _unreduced_gradients(self, own: Block, upstream: Upstream) -> Gradients:
        """The gradients of this rank's queries, and its part of those of all the keys."""
        (q, rate, *_), (k, v, exposure, clock, *_) = own.queries, own.keys
        dtype, length = working_dtype(q), q.shape[2]  # the ranks' parts add up unrounded
        learned = clock if is_learned(clock) else None
        prefixes = list(self._prefixes(own))  # first, so that its message is gone

        def zeros(x: Tensor | None, n: int) -> Any:
            return None if x is None else x.new_zeros(*x.shape[:2], n, *x.shape[3:], dtype=dtype)

        total = Gradients(
            *(zeros(x, length) for x in (q, rate, learned)),
            *(zeros(x, length * self.group.size()) for x in (k, v, exposure, learned)),
        )
        for block, rows in prefixes:
            sums = cut_gradients(total, rows, slice(block.keys.k.shape[2]))
            self.backend.backward(block, cut(upstream, rows), sums, dtype)
        return total

    def _prefixes(self, own: Block) -> Iterator[tuple[Block, slice]]:
        """Yield each chunk's block, and which of the rank's queries it has."""
        keys, length = _gathered(own.keys, self.group), own.keys.k.shape[2]
        for index, chunk in enumerate(chunks_of(length, self.group.rank(), self.group.size())):
            rows = slice(index * len(chunk), (index + 1) * len(chunk))
            block = own._replace(queries=cut(own.queries, rows), keys=cut(keys, slice(chunk.stop)))
            yield block._replace(segments=self.segments(index)), rows


def _gathered(own: Keys, group: Any) -> Keys:
    message = empty_message(own, group.size())
    _all_gather(message.flatten(), packed(own), group)
    return Keys._make(None if x is None else join_shards(x) for x in contents(message, own))
