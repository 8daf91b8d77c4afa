"""The ring: queries stay, and each hop brings them another rank's keys."""

from typing import Any

from torch import Tensor

from ..block import (
    Backend,
    Block,
    Chunks,
    Gradients,
    Keys,
    Partial,
    Segments,
    Upstream,
    cut,
    working_dtype,
)
from ..method import Documents, Method, with_segments
from .routes import Direct, KeyGradients, Relay, reached
from .zigzag import hop_chunks, hop_tokens


class Ring(Method):
    def blocks(self, length: int, rank: int, size: int) -> list[Chunks]:
        return [hop_chunks(length, rank, size, hop) for hop in range(size)]

    def forward(
        self, backend: Backend, own: Block, group: Any, documents: Documents
    ) -> tuple[Partial, Tensor]:
        dtype, route = working_dtype(own.queries.q), _route(own, group)  # sums are not rounded
        total, pairs = backend.forward(_own_block(own, group, documents), None, dtype)
        for hop, keys in route.visitors():
            block, rows = _hop_block(own, group, documents, hop, keys)
            pairs = pairs + backend.forward(block, cut(total, rows), dtype)[1]
        return total, pairs

    def backward(
        self, backend: Backend, own: Block, upstream: Upstream, group: Any, documents: Documents
    ) -> Gradients:
        dtype, route = working_dtype(own.queries.q), _route(own, group)
        total = backend.backward(_own_block(own, group, documents), upstream, None, dtype)
        for hop, keys, of_keys in route.gradients(KeyGradients(*total[3:])):
            block, rows = _hop_block(own, group, documents, hop, keys)
            sums = Gradients._make([*cut(total, rows)[:3], *of_keys])
            backend.backward(block, cut(upstream, rows), sums, dtype)
        return total


def tokens_sent(length_of_shard: int, rank: int, size: int, window: int | None) -> int:
    """The keys of each sequence that a rank sends in a pass. A `key_mask` counts as no window."""
    if window is None:
        return (size - 1) * length_of_shard
    hops = range(1, size)
    return sum(len(reached(length_of_shard, (rank + x) % size, size, x, window)) for x in hops)


def gradient_tokens_sent(length_of_shard: int, rank: int, size: int, window: int | None) -> int:
    """The keys whose gradients it sends in a backward pass, which are those that it received."""
    if window is None:
        return (size - 1) * length_of_shard
    return sum(len(reached(length_of_shard, rank, size, hop, window)) for hop in range(1, size))


def _fixed_window(own: Block) -> int | None:
    """Padding brings keys nearer, by how much only the device knows. The schedule then decides."""
    return own.window if own.keys.mask is None else None


def _route(own: Block, group: Any) -> Relay | Direct:
    window = _fixed_window(own)
    return Relay(own.keys, group) if window is None else Direct(own.keys, group, window)


def _own_block(own: Block, group: Any, documents: Documents) -> Block:
    chunks = hop_chunks(own.keys.k.shape[2], group.rank(), group.size(), 0)
    return with_segments(own._replace(chunks=chunks), documents, 0)


def _hop_block(
    own: Block, group: Any, documents: Documents, hop: int, keys: Keys
) -> tuple[Block, slice]:
    """A hop's block, and which of the rank's queries it has."""
    length, rank = own.keys.k.shape[2], group.rank()
    rows, columns = hop_tokens(length, rank, hop)
    offered, segments = len(range(length)[columns]), None
    if documents is not None:
        segments = _with_last_keys(documents[hop], offered, keys.k.shape[2])
    chunks = hop_chunks(length, rank, group.size(), hop, _fixed_window(own))
    block = own._replace(queries=cut(own.queries, rows), keys=keys, causal=False)
    return block._replace(segments=segments, chunks=chunks), rows


def _with_last_keys(segments: Segments, length: int, kept: int) -> Segments:
    """Layers with different windows share segments, which have `length` keys in each row."""
    if kept == length or not segments.longest_query:
        return segments
    offsets = segments.key_offsets
    offsets = (offsets % length - (length - kept)).clamp_(min=0).add_(offsets // length, alpha=kept)
    return segments._replace(key_offsets=offsets, longest_key=min(segments.longest_key, kept))
