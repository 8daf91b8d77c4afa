"""The unit of work that every fast backend computes: some queries against some keys.

`attention` is one causal block. A ring is one causal block, then one block per hop in which every
key comes before every query. Blocks are merged by their log-sum-exp.
"""

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# Where a block's queries and its keys lie in the whole sequence.
Chunks = tuple[list[range], list[range]]


class Queries(NamedTuple):
    q: Tensor  # [batch, heads, m, d]
    rate: Tensor | None  # [batch, heads, m]
    clock: Tensor | None  # [batch, heads or 1, m]: float64, or int64 positions; None without rate
    doc: Tensor | None  # [batch, m]
    position: Tensor | None  # [batch, m]: int64, non-decreasing; None without a window


class Keys(NamedTuple):
    k: Tensor  # [batch, kv_heads, n, d]
    v: Tensor
    exposure: Tensor | None  # [batch, kv_heads, n]
    clock: Tensor | None  # [batch, heads or 1, n]
    doc: Tensor | None  # [batch, n]
    mask: Tensor | None  # [batch, n]
    position: Tensor | None  # [batch, n]


class Segments(NamedTuple):
    """A block's documents, as variable-length kernels take them: all rows end to end."""

    query_offsets: Tensor  # int32 [segments + 1], with as many segments for each row
    key_offsets: Tensor
    longest_query: int  # 0 if no query has a key here
    longest_key: int
    whole: bool  # each row is one document
    longest: tuple[tuple[int, int], ...] = ()  # (offset, length) of the few with most queries


class Block(NamedTuple):
    queries: Queries
    keys: Keys
    causal: bool  # True: the queries are the last m keys. False: they come after all the keys.
    scale: float
    cutoff: float  # ln(n / tolerance), with n the whole sequence; inf prunes nothing by decay
    window: int | None = None  # a key is seen if position_i − position_j < window
    segments: Segments | None = None
    chunks: Chunks | None = None  # in a ring, whose blocks have gaps
    tail: float = math.inf  # ln(a row's blocks / tolerance), if the bias is rate · distance alone


class Partial(NamedTuple):
    """Attention over some of the keys. A row that saw none has out 0 and lse −inf."""

    out: Tensor  # [batch, heads, m, d]
    lse: Tensor  # [batch, heads, m]
    distance: Tensor | None  # [batch, heads, m]: the softmax mean of exposure · (clock_i − clock_j)


class Upstream(NamedTuple):
    """What the backward pass needs of each query's whole row, whichever block it is working on."""

    d_out: Tensor
    out: Tensor
    lse: Tensor  # +inf on an empty row, so that its probabilities are 0
    distance: Tensor | None

    @property
    def delta(self) -> Tensor:
        return (self.d_out.to(self.lse.dtype) * self.out).sum(-1)


class Gradients(NamedTuple):
    q: Tensor
    rate: Tensor | None
    query_clock: Tensor | None
    k: Tensor
    v: Tensor
    exposure: Tensor | None
    key_clock: Tensor | None


class Backend(Protocol):
    """A module with these two functions. Each may return more precision than `dtype` asks for."""

    def forward(
        self, block: Block, running: Partial | None, dtype: torch.dtype
    ) -> tuple[Partial, Tensor]:
        """Return the result and the pairs computed, [batch, heads].

        `running` is the result over other keys, if any. This block is merged into it, in place.
        """

    def backward(
        self, block: Block, upstream: Upstream, totals: Gradients | None, dtype: torch.dtype
    ) -> Gradients:
        """Return the block's gradients, added in place to `totals` if those are given."""


def working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def dense_rows(*vectors: Tensor) -> list[Tensor]:
    """Copy those tensors whose last dimension has gaps, which fused kernels cannot read."""
    return [x if x.stride(-1) == 1 else x.contiguous() for x in vectors]


def laid_out_like(model: Tensor, x: Tensor) -> Tensor:
    """`x` with the dtype and strides of `model`, which may be on the meta device."""
    strides = zip(x.shape, x.stride(), model.stride(), strict=True)
    if x.dtype == model.dtype and all(size == 1 or a == b for size, a, b in strides):
        return x
    return torch.empty_like(model, device=x.device).copy_(x)


def cut(fields: Any, tokens: slice) -> Any:
    """Slice a named tuple's tensors along the sequence: dimension 1 of a 2-D tensor, else 2."""
    return fields._make(
        None if x is None else x[:, tokens] if x.ndim == 2 else x[:, :, tokens] for x in fields
    )


def cut_gradients(gradients: Gradients, rows: slice, columns: slice) -> Gradients:
    return Gradients(*cut(gradients, rows)[:3], *cut(gradients, columns)[3:])


def for_heads(tensor: Tensor, heads: int) -> Tensor:
    """Repeat [batch, fewer heads, ...] for each of the query heads that share an entry."""
    if tensor.shape[1] == heads:
        return tensor
    return tensor.repeat_interleave(heads // tensor.shape[1], 1)


def is_learned(clock: Tensor | None) -> bool:
    """Tell the caller's clock, which gets a gradient, from plain positions."""
    return clock is not None and clock.is_floating_point()


def merge(first: Partial, second: Partial) -> Partial:
    """Combine attention over two disjoint sets of keys."""
    lse = torch.logaddexp(first.lse, second.lse)
    share = torch.where(lse == -math.inf, 0.0, torch.sigmoid(second.lse - first.lse))
    distance = None
    if first.distance is not None and second.distance is not None:
        distance = torch.lerp(first.distance, second.distance, share)
    return Partial(torch.lerp(first.out, second.out, share[..., None]), lse, distance)


def merge_into(running: Partial | None, result: Partial) -> Partial:
    if running is None:
        return result
    for target, merged in zip(running, merge(running, result), strict=True):
        if target is not None and merged is not None:
            target.copy_(merged)
    return running


def add_sinks(result: Partial, sinks: Tensor) -> Partial:
    """Merge in one more key for each head, of value 0 and at distance 0. Overwrites `result`."""
    sinks = sinks[:, None]
    # Finite, or an empty row with a sink of −inf would be NaN.
    share = torch.sigmoid(result.lse.clamp(min=torch.finfo(result.lse.dtype).min) - sinks)
    distance = None if result.distance is None else result.distance.mul_(share)
    return Partial(result.out.mul_(share[..., None]), torch.logaddexp(result.lse, sinks), distance)


def sinks_backward(sinks: Tensor, upstream: Upstream, d_rate: Tensor | None) -> Tensor:
    """Return the sinks' gradient, and add their term to the rate's in place.

    Backends centre the rate's gradient on the row's mean distance. That needs Σ dS = 0, which holds
    only with the sink in the sum.
    """
    d_logit = -torch.exp(sinks[:, None] - upstream.lse) * upstream.delta
    if d_rate is not None and upstream.distance is not None:
        d_rate.addcmul_(d_logit, upstream.distance)
    return d_logit.sum((0, 2))


def add_into(totals: Gradients | None, gradients: Gradients) -> Gradients:
    if totals is None:
        return gradients
    for total, part in zip(totals, gradients, strict=True):
        if total is not None and part is not None:
            total += part
    return totals


def upstream_of(d_out: Tensor, result: Partial) -> Upstream:
    lse = result.lse.nan_to_num(math.nan, math.inf, neginf=math.inf)
    return Upstream(d_out, result.out, lse, result.distance)


def norms(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, dtype=working_dtype(vectors))


def key_norms(k: Tensor, mask: Tensor | None) -> Tensor:
    """The keys' norms, [batch, kv_heads, n], with 0 on padding."""
    return norms(k) if mask is None else norms(k).masked_fill(~mask[:, None], 0)


def cutoffs(block: Block, rate: Tensor) -> Tensor | float:
    """How far below its row's log-sum-exp a logit must lie for its key to be dropped.

    Where the weights of the far keys are under a geometric series, those count as 1 + 1 / rate
    keys and not as n. All of a block must then use one ceiling. The README has the proof.
    """
    if block.tail == math.inf:
        return block.cutoff
    return rate.abs().reciprocal().log1p().add(block.tail).clamp(max=block.cutoff)


def reach(block: Block, ceiling: Tensor, floor: Tensor, rate: Tensor) -> Tensor:
    """The exposure · (clock_i − clock_j) beyond which all keys together weigh under the tolerance.

    `ceiling` bounds scale · q·k from above, and `floor` the row's log-sum-exp from below. A NaN
    anywhere prunes nothing.
    """
    found = (ceiling - floor + cutoffs(block, rate)) / rate.abs()  # −0.0 must give +inf
    return found.nan_to_num(math.inf, math.inf, -math.inf)


def block_reach(block: Block, floor: Tensor, longest_key: Tensor | None = None) -> Tensor:
    """Each query's reach, [batch, heads, m], against the block's longest key or the one given."""
    q, rate = block.queries.q, block.queries.rate
    if rate is None:
        return torch.full_like(floor, math.inf)
    if longest_key is None:
        longest_key = key_norms(block.keys.k, block.keys.mask).amax(-1, keepdim=True)
    ceiling = abs(block.scale) * norms(q) * for_heads(longest_key, q.shape[1])
    return reach(block, ceiling, floor, rate)
