"""Attention over a sequence that is split across ranks, and what a ring sends for it.

context/ has the methods. An exported model runs on one device, and ships none of this.
"""

from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from .arguments import Inputs, checked, checked_window
from .block import key_norms
from .context.boundaries import Boundaries
from .context.method_table import METHODS, check_method
from .context.routes import reached
from .interface import Stats, attention, backend_for, refuse_tangents, run_reference, stats_of
from .operators import Attended, differentiate, forward_operator, save_for_backward

Group = dist.ProcessGroup | None


@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, group: Group = None, *,
    return_stats: Literal[False] = False, **options: Any,
) -> Tensor: ...  # fmt: skip
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, group: Group = None, *,
    return_stats: Literal[True], **options: Any,
) -> tuple[Tensor, Stats]: ...  # fmt: skip
def ring_attention(  # type: ignore[misc]  # the overloads spell out only what sets the return type
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group = None,
    *,
    method: str = "ring",
    rate: Tensor | None = None,
    exposure: Tensor | None = None,
    clock: Tensor | None = None,
    doc_ids: Tensor | None = None,
    key_mask: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    tolerance: float = 1e-5,
    backend: str = "auto",
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, Stats]:
    """`attention` over a sequence that is split across `group` (None: all ranks).

    Every tensor is this rank's `zigzag_split` along the sequence, and so is the result. `clock`
    and `doc_ids` hold the whole sequence's values; `zigzag_cumsum` makes a clock from shards.
    `sinks` is the same on every rank, and its gradient is this rank's part of the sum.

    `method` is ring, all_gather or all_to_all, and changes only what is sent and who computes
    what. all_to_all needs kv_heads to be a multiple of the group's size.
    """
    inputs = Inputs(q, k, v, rate, exposure, clock, doc_ids, key_mask, sinks)
    options: dict[str, Any] = dict(window=window, scale=scale, tolerance=tolerance, backend=backend)
    if dist.get_world_size(group) == 1:
        check_method(method, kv_heads=1, size=1)
        return attention(**inputs._asdict(), **options, return_stats=return_stats)  # type: ignore[call-overload]
    inputs, ring = checked(inputs, tolerance), dist.group.WORLD if group is None else group
    assert ring is not None
    result = attend(inputs, ring=ring, method=method, **options)
    if not return_stats:
        return result.out
    longest_key = None
    if inputs.rate is not None:
        longest_key = key_norms(inputs.k.detach(), inputs.key_mask).amax(-1, keepdim=True)
        dist.all_reduce(longest_key, dist.ReduceOp.MAX, ring)
    return result.out, stats_of(inputs, scale, tolerance, result, ring.size(), longest_key)


def attend(
    inputs: Inputs,
    *,
    ring: Group = None,
    method: str = "ring",
    window: int | None = None,
    scale: float | None = None,
    tolerance: float = 1e-5,
    backend: str = "auto",
    boundaries: Boundaries | None = None,
    kept: Attended | None = None,
) -> Attended:
    """Attention as the trainer calls it: over the ranks of `ring`, or on one device if it is None.

    `boundaries` must describe `inputs.doc_ids`, for the same `method`. `kept` is an earlier result
    of the same call: the forward pass then does not run again, and only the backward pass is
    attached to it.
    """
    inputs, window = checked(inputs, tolerance), checked_window(window)
    backend = backend_for(inputs, window, backend, bounded=boundaries is not None)
    m, n, size = inputs.q.shape[2], inputs.k.shape[2], 1 if ring is None else ring.size()
    check_method(method, inputs.k.shape[1], size)
    if size > 1 and (m != n or m % 2):
        raise ValueError(f"zigzag shards of q and k have the same, even length; got {m} and {n}")
    if backend == "reference":
        if size > 1:
            raise ValueError("the reference backend has no ring; use backend='auto'")
        return run_reference(inputs, window, scale)
    refuse_tangents(inputs)
    documents = boundaries if boundaries is not None and backend == "varlen" else (None, None)
    settings = (*documents, window, None if scale is None else float(scale), tolerance, backend)

    def operator(inputs: Inputs, group: Group, kept: Attended | None) -> Attended:
        arguments = (*inputs, *settings, None if group is None else group.group_name, method)
        if kept is None:
            return Attended(*forward_operator(*arguments))
        return Attended(*_KeptForward.apply(*kept, *arguments))

    if size == 1:
        return operator(inputs, None, kept)
    return METHODS[method].attend(operator, inputs, ring, kept)


class _KeptForward(torch.autograd.Function):
    """Attaches the operator's backward pass to its kept result, which comes first in `values`."""

    @staticmethod
    def forward(ctx: Any, *values: Any) -> tuple[Tensor, ...]:
        kept = len(Attended._fields)
        output = tuple(x.view_as(x) for x in values[:kept])
        save_for_backward(ctx, values[kept:], output)
        return output

    @staticmethod
    def backward(ctx: Any, *d_output: Any) -> tuple[Tensor | None, ...]:
        return *[None] * len(d_output), *differentiate(ctx, *d_output)


def tokens_sent(length_of_shard: int, rank: int, size: int, window: int | None) -> int:
    """Count the keys of one sequence that a rank sends in a pass. A `key_mask` voids `window`."""
    if window is None:
        return (size - 1) * length_of_shard
    hops = range(1, size)
    return sum(len(reached(length_of_shard, (rank + x) % size, size, x, window)) for x in hops)


def gradient_tokens_sent(length_of_shard: int, rank: int, size: int, window: int | None) -> int:
    """Count the keys whose gradients a rank sends back, which are those that it received."""
    if window is None:
        return (size - 1) * length_of_shard
    return sum(len(reached(length_of_shard, rank, size, hop, window)) for hop in range(1, size))
