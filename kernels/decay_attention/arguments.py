"""Check the arguments of `attention` and `ring_attention`, and turn them into a block."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .block import Block, Keys, Queries, is_learned, working_dtype

_AUTOCAST_DTYPES = {torch.float16, torch.bfloat16, torch.float32}
_WIDEST_WINDOW = 2**31 - 1  # kernels take it in 32 bits, as they do lengths


class Inputs(NamedTuple):
    """The tensors of one call, in the order in which autograd sees them."""

    q: Tensor
    k: Tensor
    v: Tensor
    rate: Tensor | None
    exposure: Tensor | None
    clock: Tensor | None
    doc_ids: Tensor | None
    key_mask: Tensor | None
    sinks: Tensor | None = None


def checked(inputs: Inputs, tolerance: float) -> Inputs:
    """Refuse what cannot be right, and give the rest its working dtypes."""
    inputs = _autocast(inputs)
    _check_shapes(inputs)
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance is a share of the softmax mass, in [0, 1); got {tolerance}")
    q, k, v, rate, exposure, clock, doc_ids, key_mask, sinks = inputs
    if rate is None:
        exposure = clock = None
    dtype = working_dtype(q)
    return Inputs(
        q,
        k,
        v,
        rate=None if rate is None else rate.to(dtype),
        exposure=None if exposure is None else exposure.to(dtype),
        clock=None if clock is None else clock.double(),
        doc_ids=None if doc_ids is None else doc_ids.long().contiguous(),
        key_mask=None if key_mask is None else key_mask.bool(),
        # These widen as they are used, with no operation of their own.
        sinks=sinks if sinks is None or sinks.dtype in _AUTOCAST_DTYPES else sinks.to(dtype),
    )


def checked_window(window: int | None) -> int | None:
    if window is None:
        return None
    if isinstance(window, bool) or not isinstance(window, int) or window < 1:
        raise ValueError(
            "window counts the keys that a query sees, its own included, so it must be an int of "
            f"1 or more, or None for no window; got {window!r}"
        )
    return min(window, _WIDEST_WINDOW)


def check_values(inputs: Inputs) -> None:
    check_signs(rate=inputs.rate, exposure=inputs.exposure)
    for name in ("clock", "doc_ids"):
        if (tensor := getattr(inputs, name)) is not None:
            falls = tensor[..., 1:] < tensor[..., :-1]
            _refuse_any(falls, f"{name} must never decrease along the sequence")


def check_signs(**gates: Tensor | None) -> None:
    for name, tensor in gates.items():
        if tensor is not None:
            _refuse_any(tensor < 0, f"{name} must not be negative")


def _refuse_any(is_wrong: Tensor, message: str) -> None:
    """Where reading the answer would stall a device or cut a graph, the device asserts it."""
    if not is_wrong.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(~is_wrong.any(), message)
    elif is_wrong.any():
        raise ValueError(message)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A context that turns autocast off, which would narrow the bias to 16 bits."""
    if _is_autocasting(device):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def positions_of(inputs: Inputs) -> Tensor:
    """The keys' positions on one device, [batch, 1, n]. Padding takes up none."""
    if inputs.key_mask is not None:
        return inputs.key_mask[:, None].cumsum(-1)
    batch, _, n, _ = inputs.k.shape
    return torch.arange(n, device=inputs.k.device).expand(batch, 1, n)


def with_clock(inputs: Inputs, positions: Callable[[Inputs], Tensor] = positions_of) -> Inputs:
    """Fill in the default clock, which is the position."""
    if inputs.rate is None or inputs.clock is not None:
        return inputs
    return inputs._replace(clock=positions(inputs))


def scale_of(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else float(scale)


def cutoff_of(length: int, tolerance: float) -> float:
    return math.log(length) - math.log(tolerance) if tolerance else math.inf


def causal_block(
    inputs: Inputs,
    scale: float,
    cutoff: float = math.inf,
    window: int | None = None,
    positions: Callable[[Inputs], Tensor] = positions_of,
) -> Block:
    """Make the block of a call's queries against its own keys."""
    q, k, v, rate, exposure, clock, doc_ids, key_mask, _ = inputs
    position = None
    if window is not None:
        position = (positions(inputs) if clock is None or is_learned(clock) else clock)[:, 0]
    cached = k.shape[2] - q.shape[2]
    of_queries = [None if x is None else x[..., cached:] for x in (clock, doc_ids, position)]
    keys = Keys(k, v, exposure, clock, doc_ids, key_mask, position)
    return Block(Queries(q, rate, *of_queries), keys, True, scale, cutoff, window)


def pruned(block: Block, tolerance: float, ranks: int = 1) -> Block:
    """Set a block's cutoffs, so that a row loses at most `tolerance` in `ranks` such blocks."""
    keys = block.keys
    is_geometric = keys.exposure is None and not is_learned(keys.clock)
    tail = cutoff_of(ranks, tolerance) if is_geometric else math.inf
    return block._replace(cutoff=cutoff_of(keys.k.shape[2] * ranks, tolerance), tail=tail)


def _is_autocasting(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def _autocast(inputs: Inputs) -> Inputs:
    """Cast q, k and v to autocast's dtype, if it is on and they differ.

    Under autocast, norms and rotations leave q and k in float32 beside a narrower v.
    """
    vectors, device = inputs[:3], inputs.q.device
    dtypes = {x.dtype for x in vectors}
    if len(dtypes) == 1 or not _is_autocasting(device) or not dtypes <= _AUTOCAST_DTYPES:
        return inputs
    q, k, v = (x.to(torch.get_autocast_dtype(device.type)) for x in vectors)
    return inputs._replace(q=q, k=k, v=v)


def _check_shapes(inputs: Inputs) -> None:
    q, k, v = inputs[:3]
    if q.ndim != 4 or k.ndim != 4 or 0 in q.shape or 0 in k.shape:
        raise ValueError(
            "q must be [batch, heads, m, d] and k [batch, kv_heads, n, d], with no size 0; "
            f"got {list(q.shape)} and {list(k.shape)}"
        )
    batch, heads, m, d = q.shape
    _, kv_heads, n, _ = k.shape
    if heads % kv_heads:
        raise ValueError(f"q's {heads} heads must be a multiple of k's {kv_heads}")
    if m > n:
        raise ValueError(f"the queries are the last m of n positions, but m = {m} and n = {n}")
    if not q.is_floating_point() or not q.dtype == k.dtype == v.dtype:
        raise ValueError(
            f"q, k and v must share a floating dtype; got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if inputs.sinks is not None and not inputs.sinks.is_floating_point():
        raise ValueError(f"sinks must have a floating dtype; got {inputs.sinks.dtype}")
    expected = {
        "k": ("batch, kv_heads, n, d", [batch, kv_heads, n, d]),
        "v": ("batch, kv_heads, n, d", [batch, kv_heads, n, d]),
        "rate": ("batch, heads, m", [batch, heads, m]),
        "exposure": ("batch, kv_heads, n", [batch, kv_heads, n]),
        "clock": ("batch, heads, n", [batch, heads, n]),
        "doc_ids": ("batch, n", [batch, n]),
        "key_mask": ("batch, n", [batch, n]),
        "sinks": ("heads", [heads]),
    }
    for name, (meaning, shape) in expected.items():
        tensor = getattr(inputs, name)
        if tensor is not None and list(tensor.shape) != shape:
            raise ValueError(f"{name} must be [{meaning}] = {shape}; got {list(tensor.shape)}")
        if tensor is not None and tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device} but q is on {q.device}")
