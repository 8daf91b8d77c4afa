"""`attention` on one device: check a call, choose its backend, and run the operator."""

from typing import Any, Literal, NamedTuple, overload

import torch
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
    pruned,
    scale_of,
    with_clock,
    without_autocast,
)
from .backends import choose_backend
from .block import Block, Partial, add_sinks, block_reach, dense_rows, needs_gradient
from .one_query import one_query_attention
from .operators import Attended, forward_operator
from .reference import reference_attention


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
    backend = backend_for(inputs, window, backend, plain=plain)
    is_step = q.shape[2] == 1 and q.is_cpu and not (return_stats or needs_gradient(*inputs))
    with without_autocast(q.device):
        if backend == "sdpa":
            return _sdpa(*inputs[:3], scale_of(q, scale))
        if backend == "cpu" and is_step:
            step = one_query_attention(unpruned_block(inputs, window, scale))
            row = Partial(step.out, step.lse, None)
            return row.out if inputs.sinks is None else add_sinks(row, inputs.sinks).out
    if backend == "reference":
        result = run_reference(inputs, window, scale)
    else:
        refuse_tangents(inputs)
        settings = (window, None if scale is None else float(scale), tolerance, backend)
        result = Attended(*forward_operator(*inputs, None, None, *settings, None, ""))
    return (result.out, stats_of(inputs, scale, tolerance, result)) if return_stats else result.out


def backend_for(inputs: Inputs, window: int | None, backend: str, **facts: bool) -> str:
    """Call `choose_backend` with what the inputs tell, and with `facts` for the rest."""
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


def run_reference(inputs: Inputs, window: int | None, scale: float | None) -> Attended:
    """Run the reference backend, which is plain torch and needs no operator."""
    q, pairs = inputs.q, inputs.q.shape[2] * inputs.k.shape[2]
    with without_autocast(q.device):
        out, lse = reference_attention(unpruned_block(inputs, window, scale), inputs.sinks)
    return Attended(out, lse, lse.new_empty(0), torch.full(q.shape[:2], pairs, device=q.device))


def refuse_tangents(inputs: Inputs) -> None:
    """Refuse forward-mode derivatives, for which an operator would silently give 0."""
    given = () if torch.compiler.is_compiling() else [x for x in inputs if x is not None]
    if any(forward_ad.unpack_dual(x).tangent is not None for x in given):
        raise NotImplementedError("only backend='reference' has forward-mode derivatives")


def unpruned_block(inputs: Inputs, window: int | None, scale: float | None) -> Block:
    """Check the values, as the operator would, and make a block in which no key fades."""
    check_values(inputs)
    return causal_block(with_clock(inputs), scale_of(inputs.q, scale), window=window)


@torch.no_grad()
def stats_of(
    inputs: Inputs,
    scale: float | None,
    tolerance: float,
    result: Attended,
    ranks: int = 1,
    longest_key: Tensor | None = None,
) -> Stats:
    """Make a call's `Stats`. A sequence that is split over `ranks` needs its `longest_key`."""
    block = pruned(causal_block(inputs, scale_of(inputs.q, scale)), tolerance)
    # With one ceiling for all ranks, there is a single tail.
    block = block._replace(cutoff=cutoff_of(inputs.k.shape[2] * ranks, tolerance))
    return Stats(result.lse, block_reach(block, result.lse, longest_key), result.pairs)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Attend with torch's own kernels, cuDNN first. The unfused one would hold m × n."""
    q, k, v = dense_rows(q, k, v)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
