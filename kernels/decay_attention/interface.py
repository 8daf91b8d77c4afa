"""`attention` and `ring_attention`: check a call, choose its backend, and run the operator."""

import math
from typing import Any, Literal, NamedTuple, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .arguments import (
    Inputs,
    causal_block,
    check_values,
    checked,
    checked_window,
    cutoff_of,
    scale_of,
    with_clock,
    without_autocast,
)
from .backends import choose_backend
from .block import Block, Partial, add_sinks, block_reach, key_norms
from .context.boundaries import Boundaries
from .context.method_table import METHODS, ONE_DEVICE, check_method
from .method import Attended
from .one_query import one_query_attention
from .operators import forward_operator, with_kept_forward
from .reference import reference_attention

Group = dist.ProcessGroup | None


class Stats(NamedTuple):
    """What `return_stats=True` adds. None of it carries a gradient."""

    lse: Tensor  # [batch, heads, m], the sink included; with no sink, −inf on an empty row
    reach: Tensor  # [batch, heads, m]: keys past this exposure · (clock_i − clock_j) may be pruned
    pairs: Tensor  # [batch, heads]: pairs that this rank's forward pass computed, masked ones too


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_stats: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_stats: Literal[True], **options: Any
) -> tuple[Tensor, Stats]: ...
def attention(  # type: ignore[misc]  # the overloads spell out only what sets the return type
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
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
    """Causal attention with logit[i, j] = scale·q_i·k_j − rate_i·exposure_j·(clock_i − clock_j).

    Differentiable in q, k, v, rate, exposure, clock and sinks.

    Args:
        q: [batch, heads, m, d], the last m ≤ n positions.
        k, v: [batch, kv_heads, n, d].
        rate: [batch, heads, m], ≥ 0. None means no decay.
        exposure: [batch, kv_heads, n], ≥ 0. None means 1.
        clock: [batch, heads, n], float64, non-decreasing. None means position.
        doc_ids: [batch, n], non-decreasing. None means one document.
        key_mask: [batch, n], False on padding, which takes up no position. An empty row gives 0.
        window: a query sees its own position and the window − 1 before it. None means all.
        sinks: [heads], a logit that joins each row's softmax and has no value.
        scale: None means d^−½.
        tolerance: the most softmax mass that pruning may drop from a row. 0 prunes nothing.
        backend: auto, reference, cpu, triton or flash.
        return_stats: also return `Stats`.
    """
    inputs = checked(Inputs(q, k, v, rate, exposure, clock, doc_ids, key_mask, sinks), tolerance)
    window = checked_window(window)
    plain = q.shape[2] == k.shape[2] and not return_stats
    name = _choose(inputs, window, backend, plain=plain)
    with without_autocast(q.device):
        if name == "sdpa":
            return _sdpa(*inputs[:3], scale_of(q, scale))
        if name == "cpu" and not return_stats and _is_decoding_step(inputs):
            step = one_query_attention(_unpruned_block(inputs, window, scale))
            row = Partial(step.out, step.lse, None)
            return row.out if inputs.sinks is None else add_sinks(row, inputs.sinks).out
    result = _attend(inputs, None, window, scale, tolerance, name)
    return (
        (result.out, _stats(inputs, None, scale, tolerance, result)) if return_stats else result.out
    )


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
    if dist.get_world_size(group) == 1:
        check_method(method, kv_heads=1, size=1)
        options: dict[str, Any] = {"scale": scale, "tolerance": tolerance, "backend": backend}
        return attention(**inputs._asdict(), **options, window=window, return_stats=return_stats)  # type: ignore[call-overload]
    inputs, ring = checked(inputs, tolerance), dist.group.WORLD if group is None else group
    window = checked_window(window)
    name = _choose(inputs, window, backend)
    result = _attend(inputs, ring, window, scale, tolerance, name, method)
    return (
        (result.out, _stats(inputs, ring, scale, tolerance, result)) if return_stats else result.out
    )


def attend(
    inputs: Inputs,
    *,
    ring: Group = None,
    method: str = "ring",
    window: int | None = None,
    tolerance: float = 1e-5,
    backend: str = "auto",
    boundaries: Boundaries | None = None,
    kept: Attended | None = None,
) -> Attended:
    """The trainer's way in, which pays for no `Stats.reach`. A `ring` of None is no ring.

    `boundaries` must describe `inputs.doc_ids`, for the same `method`. `kept` is an earlier result
    of the same call: the forward pass then does not run again, and only the backward pass is
    attached to it.
    """
    inputs, window = checked(inputs, tolerance), checked_window(window)
    name = _choose(inputs, window, backend, bounded=boundaries is not None)
    ring = None if ring is None or ring.size() == 1 else ring
    return _attend(inputs, ring, window, None, tolerance, name, method, boundaries, kept)


def _choose(inputs: Inputs, window: int | None, backend: str, **facts: bool) -> str:
    return choose_backend(
        inputs.q,
        backend=backend,
        decay=inputs.rate is not None,
        padded=inputs.key_mask is not None,
        packed=inputs.doc_ids is not None,
        windowed=window is not None,
        sinks=inputs.sinks is not None,
        **facts,
    )


def _attend(
    inputs: Inputs,
    ring: Group,
    window: int | None,
    scale: float | None,
    tolerance: float,
    backend: str,
    method: str = "ring",
    boundaries: Boundaries | None = None,
    kept: Attended | None = None,
) -> Attended:
    q, m, n = inputs.q, inputs.q.shape[2], inputs.k.shape[2]
    check_method(method, inputs.k.shape[1], 1 if ring is None else ring.size())
    if ring is not None and (m != n or m % 2):
        raise ValueError(f"zigzag shards of q and k have the same, even length; got {m} and {n}")
    if backend == "reference":
        if ring is not None:
            raise ValueError("the reference backend has no ring; use backend='auto'")
        with without_autocast(q.device):
            out, lse = reference_attention(_unpruned_block(inputs, window, scale), inputs.sinks)
        return Attended(out, lse, lse.new_empty(0), torch.full(q.shape[:2], m * n, device=q.device))

    if not torch.compiler.is_compiling() and any(map(_has_tangent, inputs)):
        # An operator would give a tangent of 0, with no error.
        raise NotImplementedError("only backend='reference' has forward-mode derivatives")
    documents = boundaries if boundaries is not None and backend == "varlen" else (None, None)
    settings = (*documents, window, None if scale is None else float(scale), tolerance, backend)

    def operator(inputs: Inputs, group: Group, kept: Attended | None) -> Attended:
        arguments = (*inputs, *settings, None if group is None else group.group_name, method)
        if kept is None:
            return Attended(*forward_operator(*arguments))
        return with_kept_forward(kept, *arguments)

    return (ONE_DEVICE if ring is None else METHODS[method]).attend(operator, inputs, ring, kept)


def _has_tangent(x: Tensor | None) -> bool:
    return x is not None and forward_ad.unpack_dual(x).tangent is not None


def _unpruned_block(inputs: Inputs, window: int | None, scale: float | None) -> Block:
    """For the paths that are plain torch. The operator checks the values of the others."""
    check_values(inputs)
    return causal_block(with_clock(inputs), scale_of(inputs.q, scale), math.inf, window)


@torch.no_grad()
def _stats(
    inputs: Inputs, ring: Group, scale: float | None, tolerance: float, result: Attended
) -> Stats:
    length = inputs.k.shape[2] * (1 if ring is None else ring.size())
    block = causal_block(inputs, scale_of(inputs.q, scale), cutoff_of(length, tolerance))
    longest_key = None
    if ring is not None and inputs.rate is not None:
        longest_key = key_norms(block.keys).amax(-1, keepdim=True)
        dist.all_reduce(longest_key, dist.ReduceOp.MAX, ring)
    return Stats(result.lse, block_reach(block, result.lse, longest_key), result.pairs)


def _is_decoding_step(inputs: Inputs) -> bool:
    if inputs.q.shape[2] > 1 or not inputs.q.is_cpu:
        return False
    return not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs))


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """torch's own kernels, cuDNN first. Its unfused one, which holds m × n, is left out."""
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
