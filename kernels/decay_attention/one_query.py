"""A decoding step in plain torch: one query a head, and no gradient.

The row's bias is written out, and the heads that share a key/value head go through torch's fused
CPU kernel as the rows of one tile, which reads their keys once. Given the cache's running bounds,
the near keys come first. Their log-sum-exp is the floor that tells how much farther each key/value
head must read.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .block import Block, cut, dense_rows, norms, reach, working_dtype
from .cpu.tiles import fused_forward

NEAR = 1024  # keys that every head reads
GRAIN = 128  # beyond those, a head reads or skips this many together
CALL_COST = 1 << 17  # a call of its own takes as long as reading this many elements of k
_SPARSE = 0.3  # under this share, copying the keys within reach beats reading them all


class Step(NamedTuple):
    out: Tensor  # [batch, heads, 1, d]
    lse: Tensor  # [batch, heads, 1]
    keys_read: Tensor  # [batch, kv_heads]


class _Row(NamedTuple):
    """One query for each head, with the gates and masks that bias its logits.

    The tensors are [batch, kv_heads, heads of each or 1, ...]. `of` drops the first two.
    """

    q: Tensor  # [..., d]
    rate: Tensor | None  # [..., 1]
    now: Tensor | None  # [..., 1]: the query's clock
    clock: Tensor | None  # [..., n]
    exposure: Tensor | None  # [..., n]
    hidden: Tensor | None  # [..., n]

    def of(self, batch: int, head: int) -> "_Row":
        gates = (x if x is None else x[batch, head % x.shape[1]] for x in self[1:])
        return _Row(self.q[batch, head], *gates)

    def at(self, keys: Tensor) -> "_Row":
        return _Row(*self[:3], *(x if x is None else x.index_select(-1, keys) for x in self[3:]))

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
    """Attend with one query a head. With `bounds`, values are read on the host."""
    block = _within_window(block)
    row, (k, v) = _row(block), dense_rows(*block.keys[:2])
    batch, kv_heads, n, d = k.shape
    split = 0  # where the near keys begin
    if bounds is not None and row.rate is not None and block.cutoff < math.inf:
        worthwhile = batch * kv_heads * (n - NEAR) * d > 4 * CALL_COST
        split = (n - NEAR) // GRAIN * GRAIN if worthwhile else 0
    near = slice(split, None)
    out, lse = _attend(row, row.q, k[:, :, near], v[:, :, near], row.bias(near), block.scale)
    read = torch.full((batch, kv_heads), n - split, device=k.device)
    if split and bounds is not None:
        starts, reaches = _starts(block, row, bounds, lse, split)
        if min(starts) < split:
            outs, lses, counts = _far(block, row, k, v, starts, split, reaches)
            out, lse = merged(
                torch.cat([out.flatten(0, 1)[:, None], outs], 1),
                torch.cat([lse.flatten(0, 1)[:, None], lses], 1),
            )
            read += torch.tensor(counts).view(batch, kv_heads)
    return Step(out.to(k.dtype).reshape(batch, -1, 1, d), lse.reshape(batch, -1, 1), read)


def merged(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Combine attention over the disjoint sets of keys along dimension 1."""
    shares = lses.softmax(1).nan_to_num_(0)  # an empty row gives 0
    return (shares[..., None] * outs).sum(1), lses.logsumexp(1)


def _starts(
    block: Block, row: _Row, bounds: Tensor, floor: Tensor, split: int
) -> tuple[list[int], Tensor]:
    """Each key/value head's first key within reach, and each query's reach."""
    assert row.rate is not None and row.clock is not None and row.now is not None
    longest_key, least_exposure = bounds[:, :, None, None].unbind(-1)
    ceiling = norms(row.q)[..., None] * longest_key * abs(block.scale)
    reaches = reach(block, ceiling, floor[..., None], row.rate)
    # A grain's last key is its nearest, so no key of the grain has faded less than this.
    least = least_exposure * (row.now - row.clock[..., GRAIN - 1 : split : GRAIN])
    faded = (least > reaches).all(2).sum(-1)
    return [GRAIN * count for counts in faded.tolist() for count in counts], reaches


def _far(
    block: Block, row: _Row, k: Tensor, v: Tensor, starts: list[int], end: int, reaches: Tensor
) -> tuple[Tensor, Tensor, list[int]]:
    """Attention over the keys from `starts` to `end`, as [batch × kv_heads, parts, ...].

    Also returns how many keys each key/value head read.
    """
    d, first = k.shape[3], min(starts)
    apart = sum((end - start) * d + CALL_COST for start in starts if start < end)
    # One shielded key spoils a head's bounds, so with an exposure each key is judged by itself.
    sifted = row.exposure is not None and (end - first) * d > 4 * CALL_COST
    if not sifted and len(starts) * (end - first) * d + CALL_COST <= apart:
        far = slice(first, end)
        out, lse = _attend(row, row.q, k[:, :, far], v[:, :, far], row.bias(far), block.scale)
        return out.flatten(0, 1)[:, None], lse.flatten(0, 1)[:, None], [end - first] * len(starts)

    # The kernel gives a thread whole heads, so a head's keys are cut into a part for each.
    parts = math.gcd(GRAIN, 1 << torch.get_num_threads().bit_length() - 1)
    size = (1, parts, row.q.shape[2])
    nothing = k.new_zeros(*size, d), reaches.new_full(size, -math.inf)
    results, counts = [nothing] * len(starts), [0] * len(starts)
    slack = _slack(row, reaches, end) if sifted else None
    for index, start in enumerate(starts):
        if start == end:
            continue
        place, far = divmod(index, k.shape[1]), slice(start, end)
        own = row.of(*place)
        kept = None if slack is None else _within_reach(slack[index], end - start, parts)
        if kept is None:
            keys, values, bias = k[*place, far], v[*place, far], own.bias(far)
        else:
            keys, values = (x[place].index_select(0, kept) for x in (k, v))
            bias = own.at(kept).bias(slice(None))
        assert bias is not None
        counts[index] = keys.shape[0]
        if counts[index]:
            keys, values = keys.view(1, parts, -1, d), values.view(1, parts, -1, d)
            bias = bias.view(1, size[2], parts, -1).transpose(1, 2)
            results[index] = _attend(own, own.q.expand(*size, d), keys, values, bias, block.scale)
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses), counts


def _slack(row: _Row, reaches: Tensor, end: int) -> Tensor:
    """[batch × kv_heads, end]: 0 for a key that no query of its head reaches. A NaN is not 0."""
    assert row.clock is not None and row.now is not None and row.exposure is not None
    elapsed = (row.now - row.clock[..., :end]).to(reaches.dtype)
    elapsed = elapsed if elapsed.shape[2] == 1 else elapsed.amin(2, keepdim=True)
    farthest = reaches.amax(2, keepdim=True)
    return farthest.addcmul(row.exposure[..., :end], elapsed, value=-1).relu_().flatten(0, 2)


def _within_reach(slack: Tensor, most: int, multiple: int) -> Tensor | None:
    """The keys with some slack, and others to fill up a multiple. None if that is many."""
    kept = slack.nonzero()[:, 0]
    if len(kept) + multiple > _SPARSE * most:
        return None
    if len(kept) % multiple == 0:
        return kept
    # Any keys will do, if they are not counted twice.
    others = (slack[: len(kept) + multiple] == 0).nonzero()[: -len(kept) % multiple, 0]
    return torch.cat([kept, others])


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
    if bias is not None and row.hidden is not None:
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
        q=dense_rows(queries.q.reshape(*keys.k.shape[:2], -1, keys.k.shape[3]))[0],
        rate=grouped(queries.rate),
        now=grouped(queries.clock),
        clock=grouped(keys.clock),
        exposure=grouped(keys.exposure),
        hidden=None if hidden is None else hidden[:, None, None],
    )
