"""`decoding_step`: attention for one new token, which reads only the cached keys within reach.

Pruning needs the longest key, and finding it would read the whole cache. So the caller keeps
`key_bounds` beside the cache, and extends them with each token.
"""

import importlib

import torch
from torch import Tensor

from .arguments import (
    Inputs,
    causal_block,
    check_signs,
    checked,
    checked_window,
    pruned,
    scale_of,
    with_clock,
    without_autocast,
)
from .backends import choose_backend
from .block import Block, Partial, add_sinks, needs_gradient, norms, working_dtype
from .one_query import Step, one_query_attention
from .operators import NAMESPACE


def key_bounds(k: Tensor, exposure: Tensor | None = None, before: Tensor | None = None) -> Tensor:
    """[batch, kv_heads, 2]: the keys' greatest norm and their least exposure.

    `before` is the bounds of the keys that came earlier. Bounds stay true when keys are dropped.
    """
    longest = norms(k.detach()).amax(-1)
    least = torch.ones_like(longest) if exposure is None else exposure.detach().amin(-1)
    if before is not None:
        longest, least = longest.maximum(before[..., 0]), least.minimum(before[..., 1])
    return torch.stack([longest, least.to(longest.dtype)], -1)


def decoding_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bounds: Tensor | None,
    length: Tensor | None = None,
    rate: Tensor | None = None,
    exposure: Tensor | None = None,
    clock: Tensor | None = None,
    key_mask: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    tolerance: float = 1e-5,
    backend: str = "auto",
) -> Step:
    """`attention` for one query a head, with no gradient and no check of the clock.

    Args:
        bounds: `key_bounds` of k and exposure. None prunes nothing.
        length: an integer on q's device, for a cache of fixed size: only this many keys are filled,
            and the query is the last of those. The rest must be finite.
        backend: auto, cpu or triton.
    """
    inputs = checked(Inputs(q, k, v, rate, exposure, clock, None, key_mask, sinks), tolerance)
    if q.shape[2] != 1:
        raise ValueError(f"a decoding step has one query a head, not {q.shape[2]}; use attention")
    if needs_gradient(*inputs):
        raise ValueError("a decoding step has no gradient; use attention, or torch.no_grad()")
    if bounds is not None and (bounds.shape != (*k.shape[:2], 2) or bounds.device != k.device):
        raise ValueError(
            f"bounds must be key_bounds(k), which is {[*k.shape[:2], 2]} on {k.device}; "
            f"got {list(bounds.shape)} on {bounds.device}"
        )
    if length is not None and not (
        isinstance(length, Tensor)
        and (length.ndim, length.is_floating_point(), length.device) == (0, False, q.device)
    ):
        raise ValueError(f"length must be an integer tensor of shape [] on {q.device}")
    if backend not in ("auto", "cpu", "triton"):
        raise ValueError(f"a decoding step's backend is auto, cpu or triton; got {backend!r}")
    backend = choose_backend(inputs.q, backend=backend, decay=True)
    settings = (checked_window(window), scale_of(q, scale), tolerance, backend)
    # The operator hides the reads on the host from torch.compile, and costs time without it.
    run = _operator if torch.compiler.is_compiling() else _step
    out, lse, keys_read = run(*inputs[:6], inputs.key_mask, bounds, length, *settings)
    if inputs.sinks is not None:
        out, lse, _ = add_sinks(Partial(out, lse, None), inputs.sinks)
    return Step(out, lse, keys_read)


def _step(
    q: Tensor, k: Tensor, v: Tensor, rate: Tensor | None, exposure: Tensor | None,
    clock: Tensor | None, key_mask: Tensor | None, bounds: Tensor | None, length: Tensor | None,
    window: int | None, scale: float, tolerance: float, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    # The bounds have the least exposure, so the cache need not be read for it.
    check_signs(rate=rate, exposure=exposure if bounds is None else bounds[..., 1])
    on_host = q.is_cpu and backend == "cpu"
    if on_host and length is not None:
        n, length = int(length), None
        if not 0 < n <= k.shape[2]:
            raise ValueError(f"length must be from 1 to the cache's {k.shape[2]}; got {n}")
        k, v = k[:, :, :n], v[:, :, :n]
        exposure, clock = (x if x is None else x[:, :, :n] for x in (exposure, clock))
        key_mask = None if key_mask is None else key_mask[:, :n]
    inputs = with_clock(Inputs(q, k, v, rate, exposure, clock, None, key_mask))
    block = pruned(causal_block(inputs, scale, window=window), tolerance)
    if length is not None:
        block = _filled(block, length)
    with without_autocast(q.device):
        if backend == "triton":  # by name, so that triton stays optional
            kernel = importlib.import_module(".triton.decoding", __package__)
            out, lse, keys_read = kernel.one_query_attention(block, bounds, length)
        else:
            out, lse, keys_read = one_query_attention(block, bounds if on_host else None)
    return out.contiguous(), lse.contiguous(), keys_read


def _filled(block: Block, length: Tensor) -> Block:
    """Move the query to the last filled key, and mask the rest, with no read on the host."""
    keys, last = block.keys, (length.long() - 1)[None]
    clock, position = (
        x if x is None else x.index_select(-1, last) for x in (keys.clock, keys.position)
    )
    filled = torch.arange(keys.k.shape[2], device=length.device).expand(len(keys.k), -1) <= last
    return block._replace(
        queries=block.queries._replace(clock=clock, position=position),
        keys=keys._replace(mask=filled if keys.mask is None else keys.mask & filled),
    )


_operator = torch.library.custom_op(f"{NAMESPACE}::decoding_step", _step, mutates_args=())


@_operator.register_fake
def _shapes(q: Tensor, k: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty(q.shape[:3], dtype=working_dtype(q))
    return q.new_empty(q.shape), lse, q.new_empty(k.shape[:2], dtype=torch.long)
