"""Zigzag shards: of 2·size equal chunks, rank r holds chunk r and its mirror, 2·size − 1 − r.

Every rank then has the same causal work on every hop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..block import Chunks


def zigzag_split(tensor: Tensor, rank: int, size: int, dim: int = -1) -> Tensor:
    """Return one rank's shard of a whole sequence."""
    length = tensor.shape[dim]
    if not 0 <= rank < size:
        raise ValueError(f"rank {rank} is not in a ring of {size}")
    if size == 1:
        return tensor
    if length % (2 * size):
        raise ValueError(
            f"a ring of {size} needs a length that is a multiple of {2 * size}; got {length}"
        )
    chunks = tensor.chunk(2 * size, dim)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim)


def zigzag_positions(
    length: int, rank: int, size: int, device: torch.device | None = None
) -> Tensor:
    """Return the positions, in a sequence of `length`, of the tokens in one rank's shard."""
    return zigzag_split(torch.arange(length, device=device), rank, size)


def hop_tokens(length: int, rank: int, hop: int) -> tuple[slice, slice]:
    """Which of a shard's queries follow which of the keys that have come `hop` ranks to it."""
    # A lower rank's early chunk precedes both of ours, and its late chunk follows both.
    # A higher rank's two chunks lie between ours.
    if hop <= rank:
        return slice(None), slice(length // 2)
    return slice(length // 2, None), slice(None)


def chunks_of(length: int, rank: int, size: int) -> list[range]:
    """The positions in a rank's two chunks, if its shard has `length` tokens."""
    half = length // 2
    return [range(chunk * half, (chunk + 1) * half) for chunk in (rank, 2 * size - 1 - rank)]


def hop_chunks(length: int, rank: int, size: int, hop: int, window: int | None = None) -> Chunks:
    """A hop's queries, and its keys that `window` reaches. Hop 0 is a rank's own block."""
    queries, keys = chunks_of(length, rank, size), chunks_of(length, (rank - hop) % size, size)
    if hop == 0:
        return queries, keys
    queries, keys = (queries, keys[:1]) if hop <= rank else (queries[1:], keys)
    first = 0 if window is None else queries[0].start - window + 1
    return queries, [range(max(x.start, first), x.stop) for x in keys if x.stop > first]


def join_shards(shards: Tensor) -> Tensor:
    """Put all ranks' [size, batch, shard] or [size, batch, heads, shard, ...] in sequence order."""
    size, *shape = shards.shape
    shape[min(2, len(shape) - 1)] *= size
    whole = shards.new_empty(shape)
    early, late, own_early, own_late = _halves(whole, shards)
    early.copy_(own_early)
    late.copy_(own_late.flip(0))
    return whole


def deal_shards(whole: Tensor, shards: Tensor) -> None:
    """Undo `join_shards`, into `shards`."""
    early, late, own_early, own_late = _halves(whole, shards)
    own_early.copy_(early)
    own_late.copy_(late.flip(0))


def _halves(whole: Tensor, shards: Tensor) -> tuple[Tensor, ...]:
    """Views of the early and the late chunks of each, with the chunks first."""
    dim = min(2, whole.ndim - 1)
    chunks = whole.unflatten(dim, (2 * len(shards), -1)).movedim(dim, 0)
    return *chunks.chunk(2), *shards.chunk(2, dim + 1)


def zigzag_cumsum(shard: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Return this rank's shard of the whole sequence's running sum, along the last dimension.

    Differentiable. Floating input is summed in float64, as a clock must be.
    """
    shard = shard.double() if shard.is_floating_point() else shard.long()
    return _scanned(shard, group, torch.cumsum, torch.add)


def zigzag_cummax(shard: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Return this rank's shard of the whole sequence's running maximum, for values of 0 or more."""
    return _scanned(shard, group, lambda x, dim: x.cummax(dim).values, torch.maximum)


def _scanned(
    shard: Tensor,
    group: dist.ProcessGroup | None,
    scan: Callable[[Tensor, int], Tensor],
    join: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Scan each chunk, and join it with the scan of all the chunks before it."""
    if dist.get_world_size(group) == 1:
        return scan(shard, -1)
    if shard.shape[-1] % 2:
        raise ValueError(f"a zigzag shard has an even length; got {shard.shape[-1]}")
    within = scan(shard.unflatten(-1, (2, -1)), -1)
    totals = _AllGather.apply(within[..., -1], group)  # [size, ..., 2]
    in_order = torch.cat([totals[..., 0], totals[..., 1].flip(0)])
    before = torch.cat([torch.zeros_like(in_order[:1]), scan(in_order[:-1], 0)])
    rank = dist.get_rank(group)
    return join(within, torch.stack([before[rank], before[-1 - rank]], -1)[..., None]).flatten(-2)


def zigzag_before(
    shards: Sequence[Tensor], count: int, group: dist.ProcessGroup | None = None
) -> Tensor:
    """Return the `count` tokens before each of this rank's chunks, with zeros before the sequence.

    `shards` are [batch, heads, tokens, size], and the result is [batch, all their heads, chunks,
    count, size]. A ring of one has a single chunk. Differentiable, with one collective each way.
    """
    size, rank = dist.get_world_size(group), dist.get_rank(group)
    if size == 1:
        batch, _, _, width = shards[0].shape
        return shards[0].new_zeros(batch, sum(x.shape[1] for x in shards), 1, count, width)
    ends = torch.cat([x.unflatten(2, (2, -1))[:, :, :, -count:] for x in shards], 1)
    each = ends.shape[3]  # a chunk may be shorter than `count`
    gathered = _AllGather.apply(ends, group).movedim(0, 2)  # [batch, heads, ranks, 2, each, size]
    in_order = torch.cat([gathered[:, :, :, 0], gathered[:, :, :, 1].flip(2)], 2).flatten(2, 3)
    in_order = torch.nn.functional.pad(in_order, (0, 0, count, 0))
    return torch.stack(
        [in_order.narrow(2, x * each, count) for x in (rank, 2 * size - 1 - rank)], 2
    )


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        gathered = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
        dist.all_gather(list(gathered), tensor.contiguous(), group)
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient, group=ctx.group)
        return gradient[dist.get_rank(ctx.group)], None
