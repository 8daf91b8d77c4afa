"""A decoding step in plain torch: one query a head, and no gradient.

The row's bias is written out, and the heads that share a key/value head go through torch's fused
CPU kernel as the rows of one tile, which reads their keys once. Given the cache's running bounds,
one call takes the keys that are near for all heads, and a key/value head that reaches farther gets
a call of its own.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .block import Block, cut, norms, reach, working_dtype
from .cpu_tiles import fused_forward

GRAIN = 256  # keys: the bounds are looked at once in this many
CALL_COST = 1 << 17  # a call of its own takes as long as reading this many elements of k
_SPARSE = 0.3  # under this share, copying the keys within reach beats reading them all


class Step(NamedTuple):
    out: Tensor  # [batch, heads, 1, d]
    lse: Tensor  # [batch, heads, 1]
    keys_read: Tensor  # [batch, kv_heads]


class _Row(NamedTuple):
    """The tensors are [batch, kv_heads, heads of each or 1, ...]; without the first two in `of`."""

    q: Tensor  # [..., d]
    rate: Tensor | None  # [..., 1]
    now: Tensor | None  # [..., 1]: the query's clock
    clock: Tensor | None  # [..., n]
    exposure: Tensor | None  # [..., n]
    hidden: Tensor | None  # [..., n]

    def of(self, batch: int, head: int) -> "_Row":
        return _Row(*(x if x is None else x[batch, head % x.shape[1]] for x in self))

    def bias(self, keys: slice) -> Tensor | None:
        dtype, bias = working_dtype(self.q), None
        if self.rate is not None:
            assert self.clock is not None and self.now is not None
            # ≤ 0, and narrowed only as a difference
            bias = self.rate * (self.clock[..., keys] - self.now).to(dtype)
            if self.exposure is not None:
                bias *= self.exposure[..., keys]
        if self.hidden is None:
            return bias
        shown = self.q.new_zeros((), dtype=dtype) if bias is None else bias
        return torch.where(self.hidden[..., keys], -math.inf, shown)


def one_query_attention(block: Block, bounds: Tensor | None = None) -> Step:
    """With `bounds`, the query must be the last key's, and values are read on the host."""
    block = _within_window(block)
    row, (k, v) = _row(block), map(_dense, block.keys[:2])
    batch, kv_heads, n, d = k.shape
    cost = CALL_COST // d
    if bounds is None or row.rate is None or block.cutoff == math.inf or batch * kv_heads * n < cost:
        out, lse = _attend(row, row.q, k, v, row.bias(slice(None)), block.scale)
        read = torch.full((batch, kv_heads), n, device=k.device)
    else:
        out, lse, read = _pruned(block, row, k, v, bounds[:, :, -n:], cost)
    return Step(out.reshape(batch, -1, 1, d), lse.reshape(batch, -1, 1), read)


def _pruned(
    block: Block, row: _Row, k: Tensor, v: Tensor, bounds: Tensor, cost: int
) -> tuple[Tensor, Tensor, Tensor]:
    starts, least_bias = _starts(block, row, k, bounds)
    n, split = k.shape[2], _split(starts, k.shape[2], cost, row.exposure is not None)
    near = slice(split, None)
    out, lse = _attend(row, row.q, k[:, :, near], v[:, :, near], row.bias(near), block.scale)
    read = [n - split] * len(starts)
    if min(starts) < split:
        # The kernel gives a thread whole heads, so a far stretch is cut into a part for each.
        parts = math.gcd(GRAIN, 1 << torch.get_num_threads().bit_length() - 1)
        outs = lse.new_zeros(len(starts), 1 + parts, *out.shape[2:])
        lses = lse.new_full(outs.shape[:3], -math.inf)
        outs[:, 0], lses[:, 0] = out.flatten(0, 1), lse.flatten(0, 1)
        for index, start in enumerate(starts):
            if start >= split:
                continue
            place, far = divmod(index, k.shape[1]), slice(start, split)
            own = row.of(*place)
            keys, values, bias = k[(*place, far)], v[(*place, far)], own.bias(far)
            assert bias is not None
            if own.exposure is not None:
                keys, values, bias = _within_reach(keys, values, bias, least_bias[place], parts)
            read[index] += len(keys)
            if len(keys):
                q, shape = own.q.expand(1, parts, -1, -1), (1, parts, -1, k.shape[3])
                bias = bias.view(1, len(bias), parts, -1).transpose(1, 2)
                found = _attend(own, q, keys.view(shape), values.view(shape), bias, block.scale)
                outs[index, 1:], lses[index, 1:] = found
        out, lse = merged(outs, lses)
    return out.to(k.dtype), lse, torch.tensor(read).view(k.shape[:2])


def merged(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Combine attention over the disjoint sets of keys along dimension 1."""
    shares = lses.softmax(1).nan_to_num_(0)  # an empty row gives 0
    return (shares[..., None] * outs).sum(1), lses.logsumexp(1)


def _starts(block: Block, row: _Row, k: Tensor, bounds: Tensor) -> tuple[list[int], Tensor]:
    """Each key/value head's first key within reach, and each query's least bias that matters.

    The bounds at key j hold for all keys up to j, and none of those is nearer than j.
    """
    assert row.rate is not None and row.clock is not None and row.now is not None
    q, edges = row.q.to(row.rate.dtype), slice(GRAIN - 1, -1, GRAIN)
    floor = (q * k[:, :, -1:]).sum(-1, keepdim=True).mul_(block.scale)  # its own key's logit
    if row.hidden is not None:
        floor.masked_fill_(row.hidden[..., -1:], -math.inf)
    longest_key, least_exposure = bounds[:, :, None, edges].unbind(-1)
    length = abs(block.scale) * norms(q)[..., None]
    distance = least_exposure * (row.now - row.clock[..., edges])
    faded = distance > reach(length * longest_key, floor, row.rate, block.cutoff)
    starts = [GRAIN * count for count in faded.all(2).sum(-1).flatten().tolist()]
    return starts, floor - length * bounds[:, :, -1:, :1] - block.cutoff


def _split(starts: list[int], n: int, cost: int, exposed: bool) -> int:
    """Where the near keys should begin, for the least reading and the fewest calls."""
    if exposed:  # one shielded key spoils the bounds, so each far key is judged by itself
        return (n - 1) // GRAIN * GRAIN if n - min(starts) > 4 * cost else min(starts)
    ordered, far, best = sorted(starts), 0, (math.inf, 0)
    for farther, split in enumerate(ordered):
        best = min(best, (far + (len(ordered) - farther) * (n - split), split))
        far += n - split + cost
    return best[1]


def _within_reach(
    k: Tensor, v: Tensor, bias: Tensor, least_bias: Tensor, multiple: int
) -> tuple[Tensor, Tensor, Tensor]:
    """One key/value head's keys that some query reaches, filled up to a multiple."""
    faded = bias < least_bias
    kept = (faded[0] if len(faded) == 1 else faded.all(0)).logical_not_().nonzero()[:, 0]
    if len(kept) > _SPARSE * len(k):
        return k, v, bias
    count = len(kept)
    kept = torch.cat([kept, kept[:1].expand(-count % multiple)]) if count else kept
    bias = bias.index_select(1, kept)
    bias[:, count:] = -math.inf
    return k.index_select(0, kept), v.index_select(0, kept), bias


def _attend(
    row: _Row, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    if not q.is_cpu:
        dtype = working_dtype(q)
        logits = scale * q.to(dtype) @ k.to(dtype).mT + (0 if bias is None else bias)
        lse = logits.logsumexp(-1)
        weights = logits.softmax(-1).masked_fill_(lse[..., None] == -math.inf, 0)
        return (weights @ v.to(dtype)).to(q.dtype), lse
    out, lse = fused_forward(q, k, v, attn_mask=bias, scale=scale)
    if bias is not None and (row.hidden is not None or row.exposure is not None):
        lse = lse.masked_fill(bias.amax(-1) == -math.inf, -math.inf)  # the kernel gives 0
    return out, lse


def _within_window(block: Block) -> Block:
    """Cut off the keys that every row's window has left behind, and mask those that some have."""
    queries, keys = block.queries, block.keys
    if block.window is None:
        return block
    if keys.mask is None:
        return block._replace(keys=cut(keys, slice(-block.window, None)))
    mask = visible(block)
    assert mask is not None
    on_host = queries.q.is_cpu and not torch.compiler.is_compiling()
    start = int(mask.any(0).byte().argmax()) if on_host else 0
    return block._replace(keys=cut(keys._replace(mask=mask), slice(start, None)))


def visible(block: Block) -> Tensor | None:
    """[batch, n]: the keys that are neither padding nor outside the window."""
    queries, keys = block.queries, block.keys
    if block.window is None:
        return keys.mask
    assert queries.position is not None and keys.position is not None
    inside = queries.position - keys.position < block.window
    return inside if keys.mask is None else keys.mask & inside


def _row(block: Block) -> _Row:
    queries, keys = block.queries, block.keys

    def grouped(x: Tensor | None) -> Tensor | None:
        return x if x is None else x.unflatten(1, (min(x.shape[1], keys.k.shape[1]), -1))

    hidden = None if keys.mask is None else ~keys.mask
    if keys.doc is not None:
        assert queries.doc is not None
        others = keys.doc != queries.doc
        hidden = others if hidden is None else hidden | others
    return _Row(
        _dense(queries.q.reshape(*keys.k.shape[:2], -1, keys.k.shape[3])),
        *map(grouped, (queries.rate, queries.clock, keys.clock, keys.exposure)),
        None if hidden is None else hidden[:, None, None],
    )


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()
