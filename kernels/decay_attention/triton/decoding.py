"""A decoding step on a GPU. The host reads nothing, so a CUDA graph can hold it.

The queries that share a key/value head are the rows of one tile. Several programs take that head's
tiles of keys in turn, newest first, and each stops at its first tile that the running bounds put
out of reach. Within a tile, it loads only the keys that some row reaches.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# ruff: noqa: N803

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..block import Block
from ..one_query import Step, merged, visible
from .backend import on_device, readable
from .tables import (
    NO_PEAK,
    load_scalars,
    load_vectors,
    padded,
    row_cutoffs,
    scalars,
    scalars_at,
    vectors,
)

_TILE_BYTES = 1 << 14  # of k
_PROGRAMS = 1024  # several for each multiprocessor
_MOST_PARTS = 128


def one_query_attention(block: Block, bounds: Tensor | None, length: Tensor | None) -> Step:
    queries, keys = block.queries, block.keys
    (batch, kv_heads, n, d), heads = keys.k.shape, queries.q.shape[1]
    q, k, v = map(readable, (queries.q.reshape(batch, kv_heads, -1, d), keys.k, keys.v))
    tile = min(128, max(16, _TILE_BYTES // (padded(d) * k.element_size())))
    parts = min(triton.cdiv(n, tile), triton.cdiv(_PROGRAMS, batch * kv_heads), _MOST_PARTS)
    outs = q.new_empty(batch, parts, heads, d, dtype=torch.float32)
    lses = outs.new_empty(batch, parts, heads)
    read = outs.new_empty(batch, parts, kv_heads, dtype=torch.long)
    bounds = None if queries.rate is None else bounds
    gates = (queries.rate, queries.clock, keys.clock, keys.exposure, visible(block), bounds)
    with on_device(q):
        decoding_kernel[parts, kv_heads, batch](
            *map(vectors, (q, k, v)), *map(scalars, gates), length, outs, lses, read,
            n, block.scale, block.cutoff, block.tail, GROUP=heads // kv_heads, D=d, TILE=tile,
        )  # fmt: skip
    out, lse = merged(outs, lses)
    return Step(out.to(queries.q.dtype)[:, :, None], lse[..., None], read.sum(1))


@triton.jit(do_not_specialize=["n"])
def decoding_kernel(
    Q, K, V, Rate, Now, Clock, Exposure, Visible, Bounds, Length,
    Outs, Lses, Read, n, scale, cutoff, tail,
    GROUP: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    part, parts = tl.program_id(0), tl.num_programs(0)
    head, batch = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    last = n - 1
    if Length is not None:
        last = tl.minimum(tl.load(Length).to(tl.int32), n) - 1
    rows, columns = tl.arange(0, padded(GROUP)), tl.arange(0, padded(D))
    members = tl.minimum(rows, GROUP - 1)  # the spare rows repeat the last query
    heads = head * GROUP + members
    q = load_vectors(Q, batch, head, members, D)
    if Rate is not None:
        rate = tl.load(scalars_at(Rate, batch, heads, 0))
        now = tl.load(scalars_at(Now, batch, heads, 0))
    if Bounds is not None:
        wide, longest_key = q.to(tl.float32), tl.load(scalars_at(Bounds, batch, head, 0))
        ceiling = tl.abs(scale) * tl.sqrt(tl.sum(wide * wide, 1)) * longest_key
        own = load_vectors(K, batch, head, last + tl.zeros([1], tl.int32), D)
        floor = scale * tl.sum(wide * own.to(tl.float32), 1)
        if Visible is not None:
            floor = tl.where(tl.load(scalars_at(Visible, batch, head, last)), floor, float("-inf"))
        least_bias = floor - ceiling - row_cutoffs(rate, cutoff, tail)
        least_exposure = tl.load(scalars_at(Bounds, batch, head, 1))

    peak = tl.full([padded(GROUP)], NO_PEAK, tl.float32)
    total = tl.zeros([padded(GROUP)], tl.float32)
    out = tl.zeros([padded(GROUP), padded(D)], tl.float32)
    read = tl.zeros([TILE], tl.int32)
    newest = last - part * TILE
    while newest >= 0:
        tokens = newest - (TILE - 1) + tl.arange(0, TILE)
        wanted, bias = tokens >= 0, tl.zeros([padded(GROUP), TILE], tl.float32)
        following = newest - parts * TILE
        if Visible is not None:
            wanted &= load_scalars(Visible, batch, head, tokens, 0) != 0
        if Rate is not None:
            then = tl.load(scalars_at(Clock, batch, heads[:, None], tl.maximum(tokens, 0)[None, :]))
            bias = rate[:, None] * (then - now[:, None]).to(tl.float32)
            if Exposure is not None:
                bias *= load_scalars(Exposure, batch, head, tokens, 0.0)[None, :]
        if Bounds is not None:  # a comparison with NaN is false, and so prunes nothing
            wanted &= tl.min((bias < least_bias[:, None]).to(tl.int32), 0) == 0
            lag = (tl.load(scalars_at(Clock, batch, heads, newest)) - now).to(tl.float32)
            if tl.min((rate * lag * least_exposure < least_bias).to(tl.int32), 0) == 1:
                following = -1
        tokens = tl.where(wanted, tokens, -1)
        k, v = load_vectors(K, batch, head, tokens, D), load_vectors(V, batch, head, tokens, D)
        logits = scale * tl.dot(q, tl.trans(k), input_precision="ieee") + bias
        logits = tl.where(wanted[None, :], logits, float("-inf"))
        higher = tl.maximum(peak, tl.max(logits, 1))
        weights, shrink = tl.exp(logits - higher[:, None]), tl.exp(peak - higher)
        total = total * shrink + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None], input_precision="ieee")
        peak, read, newest = higher, read + wanted.to(tl.int32), following

    place = (batch * parts + part) * tl.num_programs(1) + head
    slots, real, empty = place * GROUP + rows, rows < GROUP, total == 0
    total = tl.where(empty, 1.0, total)
    stored = real[:, None] & (columns < D)[None, :]
    tl.store(Outs + slots[:, None] * D + columns[None, :], out / total[:, None], stored)
    tl.store(Lses + slots, tl.where(empty, float("-inf"), peak + tl.log(total)), real)
    tl.store(Read + place, tl.sum(read, 0))
